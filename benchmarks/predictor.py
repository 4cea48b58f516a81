"""Measures a predictor's load time and its warm latency per breath."""

import time
from statistics import median

from harness import read_csv, run_vent, simulate_data, use_temp_directory


def main() -> None:
    simulate_data(200, 100)
    # The latency of the 5 models does not depend on their weights, so 1 epoch suffices.
    run_vent("cv", "--preset", "small", "--epochs", 1)
    run_vent("ensemble", "--save", "predictor.vent")
    from vent import api

    start_time = time.perf_counter()
    predictor = api.load("predictor.vent")
    first_breath, *remaining_breaths = read_csv("data/test.csv").partition_by("breath_id")
    predictor.predict(first_breath)
    print(f"Loading and the first prediction: {time.perf_counter() - start_time:.1f} s")
    latencies_ms = []
    for breath in remaining_breaths:
        start_time = time.perf_counter()
        predictor.predict(breath)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    print(f"Per breath: median {median(latencies_ms):.1f} ms, maximum {max(latencies_ms):.1f} ms")


with use_temp_directory():
    main()
