"""Measures the epoch time on an accelerator by preset and precision, on simulated data."""

from concurrent.futures import ThreadPoolExecutor

from harness import TRAIN_BREATH_COUNT, read_csv, run_vent, simulate_data, use_temp_directory

EPOCH_COUNT = 3  # The first epoch includes compilation, so the last one is timed.


def print_epoch_time(run_name: str, fold_index: int, *options: object) -> None:
    """Train one fold, and print its last epoch's duration and validation MAE."""
    run_vent("cv", "--name", run_name, "--fold", fold_index, "--epochs", EPOCH_COUNT, *options)
    history = read_csv(f"work/runs/{run_name}/fold-{fold_index}/history.csv")
    seconds = history["seconds"].diff()[-1]
    mae = history["held_out_mae"][-1]
    print(f"{run_name}: {seconds:.1f} s per epoch, raw MAE {mae:.4f}", flush=True)


def main() -> None:
    simulate_data(TRAIN_BREATH_COUNT, 100)
    for preset in ("large", "published"):
        for setting in ("bfloat16=false", "bfloat16=true"):
            print_epoch_time(f"{preset}-{setting}", 0, "--preset", preset, "--set", setting)
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(print_epoch_time, "concurrent", fold_index, "--preset", "large")
            for fold_index in (0, 1)
        ]
    for future in futures:
        future.result()


with use_temp_directory():
    main()
