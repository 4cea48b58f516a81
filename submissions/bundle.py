"""Writes a bundle: a predictor, wheels, and a notebook that uses them offline on Kaggle."""

import base64
import hashlib
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import ExitStack
from importlib import metadata, resources
from pathlib import Path
from string import Template

import vent
from vent.models.row_estimators.scikit_learn import SklearnRecipe
from vent.pipeline.datasets.files import TABLE_SUFFIXES
from vent.pipeline.prediction.loading import open_predictor
from vent.pipeline.prediction.predictor import PREDICTOR_FORMAT, Predictor
from vent.pipeline.runs.run import Run
from vent.runtime.errors import OutputPathError, PlatformError, UserCodeError
from vent.runtime.progress import log_info
from vent.storage.files import atomic_create_directory, atomic_write, try_remove_file
from vent.storage.outputs import check_output_path
from vent.storage.user_code.fitted import get_required_python
from vent.storage.workspace import OptionalDirectory, Workspace

PREDICTOR_NAME = "predictor.vent"
NOTEBOOK_NAME = "notebook.ipynb"

# Kaggle's image, as of github.com/Kaggle/docker-python at f8720c5.
IMAGE_PYTHON = "3.13"
IMAGE_ABI = "cp313"
IMAGE_PLATFORMS = (
    "manylinux2014_x86_64",
    *(f"manylinux_2_{glibc_minor}_x86_64" for glibc_minor in range(17, 36)),
)
# The packages that prediction needs, and that the image lacks or has too old. Each is bundled in
# the local version of the distribution that it maps to.
MISSING_PACKAGES = {
    "fastexcel": "fastexcel",
    "msgspec": "msgspec",
    "polars": "polars",
    "polars-runtime-32": "polars",
}

# In a source checkout, all but the first lie outside the directory of `vent`.
VENT_PACKAGES = ("vent", "vent.features", "vent.models", "vent.pipeline", "vent.submissions")
PACKAGE_FILE_SUFFIXES = (".py", ".txt", ".html", ".js")  # A checkout may hold other files too.


def bundle(
    source: Run | Path | str | Predictor,
    *,
    out: Path | str,
    trust_code: bool = False,
    data: OptionalDirectory = None,
    work: OptionalDirectory = None,
) -> list[Path]:
    """Write the files of an offline Kaggle notebook to the directory `out`; return their paths.

    They are the predictor, wheels of vent and of what Kaggle's image lacks, and the notebook. An
    earlier bundle in `out` is replaced. The other arguments are those of `predict`.

    Example:
        api.bundle("best.vent", out="for-kaggle")
    """
    if isinstance(source, Predictor):
        predictor = source
    else:
        predictor = open_predictor(source, trust_code, data, Workspace.resolve(work))
    output_directory = Path(out).expanduser()
    _check_output_directory(output_directory, predictor)
    # The notebook trusts the predictor's code, so it must first load under this user's trust.
    predictor.loaded_models  # noqa: B018
    for run in predictor.runs:
        _require_portable_code(run)
    if predictor.simulated:
        log_info("The predictor was trained on simulated data.")
    with tempfile.TemporaryDirectory(prefix="vent-") as temp_name:
        temp_directory = Path(temp_name)
        predictor.save(temp_directory / PREDICTOR_NAME)
        (temp_directory / NOTEBOOK_NAME).write_text(_build_notebook(predictor), "utf-8")
        _write_vent_wheel(temp_directory)
        _download_wheels(_list_requirements(predictor), temp_directory)
        paths = sorted(temp_directory.iterdir())
        _copy_files_atomically(paths, output_directory)
    return [output_directory / path.name for path in paths]


def _check_output_directory(directory: Path, predictor: Predictor) -> None:
    """Raise OutputPathError unless `directory` is new, is empty, or holds an earlier bundle."""
    check_output_path(directory / PREDICTOR_NAME, PREDICTOR_FORMAT, [], predictor.workspace)
    is_bundle = all((directory / name).is_file() for name in (PREDICTOR_NAME, NOTEBOOK_NAME))
    if directory.is_dir() and any(directory.iterdir()) and not is_bundle:
        raise OutputPathError(
            f"{directory} has other files than a bundle's. Specify a new directory.", path=directory
        )


def _require_portable_code(run: Run) -> None:
    """Raise UserCodeError if `run` has pickled bytecode that the image's Python cannot load."""
    versions = {label: code.python for label, code in run.recipe.code.items() if code.python}
    if isinstance(run.recipe, SklearnRecipe):
        content = run.read_weights(run.predicting_models[0])["pickle"].tobytes()
        versions.setdefault(run.recipe.estimator, get_required_python(content))
    for label, version in versions.items():
        if version not in ("", IMAGE_PYTHON):
            raise UserCodeError(
                f"Run {run.name} stores {label} as an object of Python {version}, and Kaggle has "
                f"{IMAGE_PYTHON}. Train with that version, or define it at the top level of a "
                "file, without lambdas, and name it as file.py:name.",
                part=label,
            )


def _list_requirements(predictor: Predictor) -> list[str]:
    packages = dict(MISSING_PACKAGES)
    if any(isinstance(run.recipe, SklearnRecipe) for run in predictor.runs):
        packages["scikit-learn"] = "scikit-learn"  # Its pickles load only in their own version.
        if importlib.util.find_spec("narwhals"):  # Recent versions of scikit-learn import it.
            packages["narwhals"] = "narwhals"
    return [f"{name}=={metadata.version(source)}" for name, source in packages.items()]


def _download_wheels(requirements: list[str], output_directory: Path) -> None:
    """Download wheels for the image's Python and platform, from the index that pip is set to."""
    log_info(f"Downloading wheels of {', '.join(requirements)}.")
    process = subprocess.run(
        [
            *(sys.executable, "-P", "-m", "pip", "download", "--disable-pip-version-check"),
            *("--no-input", "--no-deps", "--only-binary=:all:", f"--dest={output_directory}"),
            *("--implementation=cp", f"--python-version={IMAGE_PYTHON}", f"--abi={IMAGE_ABI}"),
            *(f"--platform={platform}" for platform in IMAGE_PLATFORMS),
            *requirements,
        ],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2]
        raise PlatformError(
            f"pip could not download the wheels, so nothing was written. Check the connection to "
            f"its index. It said: {reason}"
        )


def _write_vent_wheel(output_directory: Path) -> None:
    """Write a wheel of the vent that is running, which needs neither setup.py nor a build tool.

    It declares no dependencies, as the image or the bundle has those that prediction needs.
    """
    files = {}
    for package in VENT_PACKAGES:
        package_directory = Path(importlib.import_module(package).__path__[0])
        for path in sorted(package_directory.rglob("*")):
            if path.suffix in PACKAGE_FILE_SUFFIXES:
                parts = path.relative_to(package_directory).parts
                files["/".join([*package.split("."), *parts])] = path.read_bytes()
    stem = f"vent_kaggle-{vent.__version__}"
    for name, text in {
        "METADATA": f"Metadata-Version: 2.1\nName: vent-kaggle\nVersion: {vent.__version__}\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: vent\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nvent = vent.cli.main:main\n",
    }.items():
        files[f"{stem}.dist-info/{name}"] = text.encode()
    record_name = f"{stem}.dist-info/RECORD"
    record_lines = [f"{record_name},,\n"]
    wheel_path = output_directory / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel_path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            record_lines.append(f"{name},sha256={digest.decode()},{len(content)}\n")
        wheel.writestr(record_name, "".join(record_lines))


def _build_notebook(predictor: Predictor) -> str:
    """Return the notebook's JSON. In its template, a line `# %% TYPE` starts a cell."""
    values = {
        "competition": predictor.task.competition or "",
        "options": ["--trust-code"] if any(run.recipe.code for run in predictor.runs) else [],
        "predictor_name": PREDICTOR_NAME,
        "test_names": [f"test{suffix}" for suffix in (*TABLE_SUFFIXES, "")],
    }
    literals = {name: repr(value) for name, value in values.items()}
    template = (resources.files("vent.submissions") / "templates/notebook.py.txt").read_text(
        "utf-8"
    )
    cells = []
    for index, section in enumerate(template.split("# %% ")[1:]):
        cell_type, _, source = section.strip().partition("\n")
        cell: dict[str, object] = {"id": f"cell-{index}", "cell_type": cell_type, "metadata": {}}
        cell["source"] = Template(source).substitute(literals).splitlines(keepends=True)
        if cell_type == "code":
            cell |= {"execution_count": None, "outputs": []}
        cells.append(cell)
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {"cells": cells, "metadata": {"kernelspec": kernel}}
    return json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 5}, indent=1)


def _copy_files_atomically(paths: list[Path], directory: Path) -> None:
    """Copy `paths` into `directory`. Of its other files, remove only these wheels' old versions."""
    if not directory.exists():
        with atomic_create_directory(directory) as temp_directory:
            for path in paths:
                shutil.copyfile(path, temp_directory / path.name)
        return
    with ExitStack() as stack:  # No file is replaced until all of them are copied.
        for path in paths:
            shutil.copyfile(path, stack.enter_context(atomic_write(directory / path.name)))
    for path in paths:
        for other_path in directory.glob(f"{path.name.partition('-')[0]}-*.whl"):
            if other_path.name != path.name:
                try_remove_file(other_path)
