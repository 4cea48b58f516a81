"""The `vent couplet` command group: train, write, check and score."""

import contextlib
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vent.cli import completion, options
from vent.cli.output import print_elements, print_json
from vent.couplets import MAX_BEAM_WIDTH, MAX_LINE_LENGTH
from vent.runtime.errors import VentError

if TYPE_CHECKING:
    from vent.couplets.writer import AnswerList, CoupletWriter

DEFAULT_LINE_LENGTH = 7  # for --heads: the seven-character line of regulated verse
INPUT_PATH_TYPE = click.Path(path_type=Path, allow_dash=True, readable=False)
encoding_option = click.option(
    "--encoding", default="utf-8", show_default=True, help="The text encoding, such as gb18030."
)
model_name_option = click.option(
    "--name",
    "model_name",
    shell_complete=completion.complete_runs,
    help="The model to use.  [default: the newest]",
)
beam_option = click.option(
    "--beam",
    type=click.IntRange(1, MAX_BEAM_WIDTH),
    help="Beam width; 1 is greedy.  [default: 16, or 4 for a model of format 1]",
)
tones_option = click.option(
    "--tones",
    type=click.Choice(["classical", "modern"]),
    default="classical",
    show_default=True,
    help="The tone system: 平水韻 or Mandarin.",
)


@click.group()
def couplet() -> None:
    """Write and check Chinese couplets.

    \b
    Example:
      vent couplet check 江碧鸟逾白；山青花欲燃
      vent couplet train --time-limit 30m
      vent couplet write 晚风摇树树还挺
    """


@couplet.command()
@click.argument("corpus", type=options.PATH_TYPE, required=False)
@options.create_preset_option("Recipe: small, large or published.  [default: small]")
@click.option(
    "--name",
    shell_complete=completion.complete_runs,
    help="Name the model, or resume the one of this name.",
)
@options.seed
@options.epochs
@options.settings
@options.time_limit
@encoding_option
@options.work_directory
@options.as_json
def train(
    epochs: int | None, settings: dict[str, str], data: Path, as_json: bool, **training_options: Any
) -> None:
    """Train a couplet model.

    CORPUS is a directory with in.txt and out.txt (plain, .gz or .xz), or one file of pairs as text,
    CSV or JSON. Without it, the public corpus is downloaded into the cache. The schedule is fitted
    to --time-limit. The same command resumes it.

    \b
    Example:
      vent couplet train --time-limit 30m
      vent couplet train mine.csv --name mine
    """
    from vent.couplets.entry_points import train_couplets
    from vent.couplets.store import format_perplexity, format_reference_comparison

    model = train_couplets(settings=options.merge_epochs(settings, epochs), **training_options)
    perplexity = model.perplexity()
    if as_json:
        is_finished = perplexity is not None
        print_json({"name": model.name, "finished": is_finished, "perplexity": perplexity})
    elif perplexity is None:
        click.echo(
            f"Stopped before the time limit, which was too short. Resume with --name {model.name}."
        )
    else:
        click.echo(f"Trained model {model.name}, in {model.directory}.")
        click.echo(f"Validation perplexity: {format_perplexity(perplexity)}")
        print_elements(format_reference_comparison(perplexity))


@couplet.command()
@click.argument("line", nargs=-1)
@click.option(
    "--file",
    "input_path",
    type=INPUT_PATH_TYPE,
    help="Lines to answer, one a line; - reads standard input.",
)
@click.option("--first", is_flag=True, help="Write the first line for a given second line.")
@click.option("--heads", metavar="AB", help="Write both lines, starting with these two characters.")
@click.option(
    "--length",
    type=click.IntRange(2, MAX_LINE_LENGTH),
    help=f"Characters per line, with --heads.  [default: {DEFAULT_LINE_LENGTH}]",
)
@model_name_option
@click.option(
    "--top",
    type=click.IntRange(1, MAX_BEAM_WIDTH),
    default=1,
    show_default=True,
    help="Answers to print, best first.",
)
@beam_option
@click.option("--pin", default="", help="Characters to keep, with ? for the free positions.")
@click.option("--avoid", default="", help="Characters never to use.")
@click.option(
    "--temperature",
    type=click.FloatRange(0, 100),
    default=0,
    help="Sample instead of searching; try 0.8.",
)
@click.option("--seed", type=click.IntRange(0), help="Makes sampling repeatable.")
@tones_option
@encoding_option
@options.work_directory
@options.as_json
def write(
    line: tuple[str, ...],
    input_path: Path | None,
    heads: str | None,
    length: int | None,
    model_name: str | None,
    encoding: str,
    data: Path,
    work: Path,
    as_json: bool,
    **write_options: Any,
) -> None:
    """Answer a line, within the four strict rules.

    With --file, prints one line for each line of the file, with tabs between --top answers. On a
    terminal, with no line, it loads the model once and answers line after line.

    \b
    Example:
      vent couplet write 晚风摇树树还挺 --top 5
      vent couplet write 晚风摇树树还挺 --pin '晨??????' --avoid 死病
      vent couplet write --first 细雨润红花
      vent couplet write --heads 春福 --length 5
    """
    is_first_line = write_options["first"]
    input_count = [bool(line), input_path is not None, heads is not None].count(True)
    is_interactive = input_count == 0 and sys.stdin is not None and sys.stdin.isatty()
    if input_count != 1 and not is_interactive:
        raise click.UsageError("Expected exactly one of LINE, --file and --heads.")
    if heads is not None and (is_first_line or write_options["pin"]):
        raise click.UsageError("--heads cannot be combined with --first or --pin.")
    if heads is None and length is not None:
        raise click.UsageError("--length requires --heads.")
    if math.isnan(write_options["temperature"]):
        raise click.UsageError("--temperature must be a number; got nan.")
    from vent.couplets.entry_points import couplet_writer

    writer = couplet_writer(model_name, work=work)
    model_name = writer.model.name
    if heads is not None:
        del write_options["first"], write_options["pin"]
        couplets = writer.write_heads(heads, length=length or DEFAULT_LINE_LENGTH, **write_options)
        if as_json:
            print_json({"model": model_name, "couplets": [asdict(pair) for pair in couplets]})
        else:
            click.echo("\n\n".join(f"{pair.first}\n{pair.second}" for pair in couplets))
    elif input_path is not None:
        results = writer.write_many(input_path, encoding=encoding, **write_options)
        if as_json:
            records = [
                _serialize_answers(answers, model_name, is_first_line) for answers in results
            ]
            print_json(records)
        else:
            click.echo("\n".join(_join_answers(answers, "\t") for answers in results))
    elif line:
        _write_and_print(writer, "".join(line), write_options, as_json)
    else:
        _run_interactive_prompt(writer, write_options, as_json)


def _serialize_answers(
    answers: "AnswerList", model_name: str, is_first_line: bool
) -> dict[str, Any]:
    """Return the JSON record for `answers`. `is_first_line` is True if they are first lines."""
    source_key = "second" if is_first_line else "first"
    return {
        "model": model_name,
        source_key: answers.source_line,
        "answers": [asdict(answer) for answer in answers],
    }


def _join_answers(answers: "AnswerList", separator: str) -> str:
    return separator.join(answer.line for answer in answers)


def _write_and_print(
    writer: "CoupletWriter", line: str, write_options: dict[str, Any], as_json: bool
) -> None:
    """Generate the answers to `line`, and print them as JSON or one per output line."""
    answers = writer.write(line, **write_options)
    if as_json:
        print_json(_serialize_answers(answers, writer.model.name, write_options["first"]))
    else:
        click.echo(_join_answers(answers, "\n"))


def _run_interactive_prompt(
    writer: "CoupletWriter", write_options: dict[str, Any], as_json: bool
) -> None:
    """Answer lines from stdin until EOF or SIGINT. Invalid input prints an error and continues."""
    # Warm-up call: load the model and the tone data before showing the prompt.
    writer.write("春", first=write_options["first"], tones=write_options["tones"])
    with contextlib.suppress(ImportError):  # readline is unavailable on Windows.
        import readline  # noqa: F401  (The import enables editing of wide characters in input().)
    prompt = "下联> " if write_options["first"] else "上联> "
    click.echo("Type a line to have it answered. Ctrl-D ends.", err=True)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            try:
                line = input(prompt)
                if line.strip():
                    _write_and_print(writer, line, write_options, as_json)
            except (VentError, UnicodeError) as error:
                click.echo(f"Error: {error}", err=True)
    click.echo(err=True)


@couplet.command()
@click.argument("first", required=False)
@click.argument("second", required=False)
@click.option(
    "--file", "input_path", type=INPUT_PATH_TYPE, help="Couplets to check; - reads standard input."
)
@tones_option
@encoding_option
@options.hidden_directories
@options.as_json
def check(
    first: str | None,
    second: str | None,
    input_path: Path | None,
    tones: str,
    encoding: str,
    as_json: bool,
    **_unused_directories: Path,
) -> None:
    """Check a couplet's rules and tones. It needs no model.

    Give the two lines, or the whole couplet as one text. Shows the tone under each character:
    平 level, 仄 oblique, 中 either. With --file, prints one line for each couplet. Exits 1 if any
    has a fault.

    \b
    Example:
      vent couplet check 江碧鸟逾白 山青花欲燃
      vent couplet check 江碧鸟逾白；山青花欲燃
      vent couplet check --file class.txt
    """
    from vent.couplets.checker import check_couplet, check_file

    if first is not None and input_path is None:
        result = check_couplet(first, second, tones=tones)
        if as_json:
            print_json(asdict(result))
        else:
            print_elements(result.get_display_elements())
        sys.exit(0 if result.passed else 1)
    if first is not None or input_path is None:
        raise click.UsageError("Expected exactly one of a couplet and --file.")
    results = check_file(input_path, encoding, tones)
    passed_count = sum(result.passed for _, result in results)
    if as_json:
        print_json([{"line": line_number} | asdict(result) for line_number, result in results])
    else:
        summaries = [f"{line_number}: {result.format_summary()}" for line_number, result in results]
        click.echo("\n".join(summaries))
        click.echo(f"{passed_count:,} of {len(results):,} couplets pass.", err=True)
    sys.exit(0 if passed_count == len(results) else 1)


@couplet.command()
@click.argument("corpus", type=options.PATH_TYPE, required=False)
@model_name_option
@beam_option
@tones_option
@encoding_option
@options.work_directory
@options.as_json
def score(model_name: str | None, data: Path, as_json: bool, **scoring_options: Any) -> None:
    """Print perplexity, BLEU with its interval, and the rates of rules and tones.

    Without CORPUS, it scores the test pairs of the public corpus.

    \b
    Example:
      vent couplet score
    """
    from vent.couplets.entry_points import score_couplets

    metrics = score_couplets(name=model_name, **scoring_options)
    if as_json:
        print_json(asdict(metrics))
    else:
        print_elements(metrics.get_display_elements())
