"""The direction of imports, the core's vocabulary, lazy imports, and the command reference."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest
from support import REPOSITORY

# A package imports only itself and those of later layers.
LAYERS = [
    {"cli"},
    {"api"},
    {"ventilator", "couplets"},
    {"analysis"},
    {"submissions"},
    {"pipeline"},
    {"models"},
    {"features"},
    {"tables"},
    {"storage"},
    {"runtime"},
]
CORE_PACKAGES = sorted(set().union(*LAYERS[3:]))
# The couplet writer shares only the training loop with the tasks.
COUPLETS_DEPENDENCIES = {"couplets", "models", "tables", "storage", "runtime"}
VENTILATOR_WORD_PATTERN = re.compile(
    r"(?<![a-z])(u_in|u_out|time_step|breath\w*|lungs?|pressures?|cmh2o|ventilator)(?![a-z])"
)
# After each command, it prints the heavy libraries that have been loaded so far.
IMPORT_PROBE_SCRIPT = """
import contextlib, sys
from vent.cli.main import vent
for command in sys.argv[1:]:
    with contextlib.redirect_stdout(sys.stderr):
        vent(command.split(), standalone_mode=False)
    print(*(name for name in ("numpy", "polars", "keras", "tensorflow") if name in sys.modules))
"""


def list_imported_names(source, package):
    """Return the absolute names in vent that a module of `package` imports, in any syntax."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("vent.")]


def build_import_graph(source_by_path):
    """Return the modules that each module imports."""
    path_by_module = {
        "vent." + path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
        for path in source_by_path
    }
    graph = {}
    for module, path in path_by_module.items():
        package = ".".join(["vent", *path.split("/")[:-1]])
        names = list_imported_names(source_by_path[path], package)
        graph[module] = {
            name if name in path_by_module else name.rpartition(".")[0] for name in names
        }
    return graph


@functools.cache
def build_project_graph():
    source_by_path = {
        path.relative_to(find_package(name).parent).as_posix(): path.read_text("utf-8")
        for name in set().union(*LAYERS)
        for path in find_package(name).rglob("*.py")
    }
    return build_import_graph(source_by_path)


def find_package(name):
    top_level = REPOSITORY / name
    return top_level if top_level.is_dir() else REPOSITORY / "vent" / name


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def find_ventilator_words(text):
    """Return the matches, also within identifiers such as `by_lung` and `BreathView`."""
    return VENTILATOR_WORD_PATTERN.findall(re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", text).lower())


@pytest.mark.parametrize(
    "source",
    [
        "from vent.cli import main",
        "import vent.cli.main as commands",
        "from . import main",
        "def import_lazily():\n    from ..cli.main import vent",
        "if TYPE_CHECKING:\n    from .main import vent",
    ],
)
def test_each_import_syntax_is_detected_and_closes_a_cycle(source):
    graph = build_import_graph({"cli/data.py": source, "cli/main.py": "from .data import features"})
    assert graph["vent.cli.data"] == {"vent.cli.main"}
    assert set(find_cycle(graph)) == {"vent.cli.data", "vent.cli.main"}


def test_imports_point_to_lower_layers():
    layer_indices = {package: index for index, layer in enumerate(LAYERS) for package in layer}
    init_files = [*REPOSITORY.glob("*/__init__.py"), *REPOSITORY.glob("vent/*/__init__.py")]
    assert {path.parent.name for path in init_files} == {"vent", *layer_indices}
    for module, imported_modules in build_project_graph().items():
        importer = module.split(".")[1]
        for imported in {name.split(".")[1] for name in imported_modules - {"vent"}} - {importer}:
            assert layer_indices[imported] > layer_indices[importer], (module, imported)
            assert importer != "couplets" or imported in COUPLETS_DEPENDENCIES, (module, imported)


def test_there_is_no_import_cycle():
    assert find_cycle(build_project_graph()) is None


def test_ventilator_words_are_found_within_identifiers_and_not_within_other_words():
    text = "class BreathView: by_lung = row['u_in']  # in cmH2O, from a plunger's menu_index"
    assert find_ventilator_words(text) == ["breath", "lung", "u_in", "cmh2o"]


@pytest.mark.parametrize("package", CORE_PACKAGES)
def test_the_core_does_not_name_the_ventilator_or_its_columns(package):
    paths = [path for path in find_package(package).rglob("*.*") if "__pycache__" not in path.parts]
    assert paths
    words_by_path = {str(path): find_ventilator_words(path.read_text("utf-8")) for path in paths}
    assert not {path: set(words) for path, words in words_by_path.items() if words}


@pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="this is no git checkout")
def test_git_tracks_no_symbolic_link():
    listing = subprocess.check_output(["git", "ls-files", "--stage"], cwd=REPOSITORY, text=True)
    assert "\tsetup.py" in listing
    assert not [line for line in listing.splitlines() if line.startswith("120000")]


def test_commands_that_need_no_model_do_not_import_keras(trained_project):
    commands = ["features", "match data/test.csv --out m.csv", "score", "runs", "ensemble"]
    arguments = [sys.executable, "-c", IMPORT_PROBE_SCRIPT, "--help", *commands]
    output = subprocess.check_output(arguments, cwd=trained_project.directory, text=True)
    assert output.splitlines() == ["", *["numpy polars"] * len(commands)]


def test_importing_vent_exposes_the_api_without_keras(tmp_path):
    script = (
        "import sys, vent; print(vent.api.cv.__name__, vent.__version__, 'keras' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert re.fullmatch(r"cv \d+\.\d+\.\d+ False\n", output)


def test_the_command_reference_is_current_and_each_command_has_an_example():
    reference = subprocess.check_output(
        [sys.executable, "-X", "utf8", "docs/reference.py"], cwd=REPOSITORY, encoding="utf-8"
    )
    stored_reference = (REPOSITORY / "docs/commands.md").read_text(encoding="utf-8")
    assert reference == stored_reference, "run make reference"
    for section in reference.split("\n## ")[1:]:
        assert f"Example:\n    {section.splitlines()[0]}" in section
