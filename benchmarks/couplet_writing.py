"""Measure the latency of a trained couplet model, and the speedup of batched decoding with a
key-value cache over unbatched decoding without one."""

import time
from pathlib import Path

import click
import numpy as np
from harness import EXISTING_PATH, run_vent

from vent import api
from vent.couplets.beam_search import search_answers
from vent.couplets.constraints import LineConstraints
from vent.couplets.corpus import read_corpus
from vent.couplets.decoder import Decoder
from vent.couplets.store import open_finished_model
from vent.models.backend import ops
from vent.storage.workspace import Workspace

SAMPLE_LINE_COUNT = 100  # lines timed for the warm latency and for the uncached baseline


def generate_without_cache(decoder: Decoder, constraints: LineConstraints) -> str:
    """Return the greedy answer, encoding once and decoding the full prefix at every position."""
    source_ids = ops.convert_to_tensor(decoder.encode_lines([constraints.source_line]))
    encoder_output = decoder.model.encode_source(source_ids)
    prefix_ids = []

    def score_next_tokens(
        parent_indices: np.ndarray, previous_ids: np.ndarray, position: int
    ) -> np.ndarray:
        prefix_ids.append(previous_ids[0])
        decoder_input_ids = ops.convert_to_tensor([prefix_ids])
        logits = decoder.model.decode_sequence(encoder_output, decoder_input_ids, None)
        return ops.convert_to_numpy(ops.log_softmax(logits[:, -1]))

    token_attributes = decoder.get_token_attributes("classical")
    answers = search_answers([constraints], score_next_tokens, token_attributes, beam_width=1)[0]
    return answers[0].line


def measure_median_seconds(*arguments: object) -> float:
    """Return the median wall time of 3 runs of `vent` with `arguments`."""
    return float(np.median([run_vent(*arguments).seconds for _ in range(3)]))


def report_latency(line_constraints: list[LineConstraints], work_directory: Path) -> None:
    """Print the cold-start times of `write` and `check`, and the warm per-line latency."""
    source_line = line_constraints[0].source_line
    write_seconds = measure_median_seconds(
        "couplet", "write", source_line, "--work", work_directory
    )
    print(f"One line from a cold start, median of 3: {write_seconds:.1f} s")
    check_seconds = measure_median_seconds("couplet", "check", "江碧鸟逾白", "山青花欲燃")
    print(f"vent couplet check, median of 3: {check_seconds:.2f} s")

    writer = api.couplet_writer(work=work_directory)
    latencies = []
    for constraints in line_constraints[: SAMPLE_LINE_COUNT + 1]:
        start_time = time.perf_counter()
        writer.write(constraints.source_line)
        latencies.append(time.perf_counter() - start_time)
    warm_latencies = latencies[1:]  # The first call includes loading the model.
    print(
        f"Per line, warm: median {np.median(warm_latencies):.2f} s, "
        f"maximum {max(warm_latencies):.2f} s"
    )


def report_speedup(line_constraints: list[LineConstraints], work_directory: Path) -> None:
    """Print the greedy decoding time with batching and caching, and that of the baseline."""
    decoder = Decoder(open_finished_model(Workspace(work_directory), None))
    start_time = time.perf_counter()
    answers_by_line = decoder.generate_answers(line_constraints, 1, "classical")
    batched_seconds = time.perf_counter() - start_time
    batched_lines = [answers[0].line for answers in answers_by_line]

    # The baseline runs on an evenly spaced sample, and is extrapolated by character count.
    stride = max(1, len(line_constraints) // SAMPLE_LINE_COUNT)
    start_time = time.perf_counter()
    baseline_lines = [
        generate_without_cache(decoder, constraints) for constraints in line_constraints[::stride]
    ]
    sample_seconds = time.perf_counter() - start_time
    baseline_seconds = sample_seconds * len("".join(batched_lines)) / len("".join(baseline_lines))

    line_pairs = zip(baseline_lines, batched_lines[::stride], strict=True)
    agreement_rate = np.mean([expected == actual for expected, actual in line_pairs])
    print(
        f"{len(line_constraints):,} lines, greedy: {batched_seconds:.1f} s against "
        f"{baseline_seconds:.0f} s; {agreement_rate:.0%} identical"
    )
    print(f"{baseline_seconds / batched_seconds:.0f} times faster")


@click.command(help=__doc__)
@click.argument("corpus", type=EXISTING_PATH)
@click.option("--work", "work_directory", type=EXISTING_PATH, default="work")
def main(corpus: Path, work_directory: Path) -> None:
    first_lines = read_corpus(corpus, "utf-8").first_lines
    line_constraints = [LineConstraints.from_line(line) for line in first_lines]
    report_latency(line_constraints, work_directory)
    report_speedup(line_constraints, work_directory)


main()
