"""Generated tables of three tasks that are not the ventilator's, and minimal networks for them."""

import json

import numpy as np
import polars as pl

# A press: short cycles with two targets, an auxiliary one, text, and empty cells.
PRESS_TASK = {
    "id": "key",
    "sequence": "cycle",
    "order": "tick",
    "inputs": ["drive", "heat", "alloy"],
    "targets": ["force", "torque"],
    "auxiliary": ["wear"],
    "scored": "tick < 10",
    "weight": "1 / noise",
    "group": "operator",
    "by": {"metal": ["alloy"]},
    "metric": "rmse",
    "missing": [-999],
    "competition": "press-contest",
}
OUTPUTS = ["force", "torque", "wear"]
# A rig: one long recording of a low-pass filter.
RIG_TASK = {
    "order": "time",
    "inputs": ["volts"],
    "targets": ["speed"],
    "metric": "rmse",
    "causal": True,
}
# A pump: short shifts whose target is a class, with empty labels.
PUMP_TASK = {
    "id": "key",
    "sequence": "shift",
    "order": "tick",
    "inputs": ["flow", "heat"],
    "targets": ["state"],
    "competition": "pump-contest",
}
STATES = ["fault", "idle", "run"]

TOY_SETTINGS = {"width": 8, "blocks": 1, "heads": 2, "feed_forward": 8, "batch_size": 8}
TOY_SETTINGS |= {"block": "convolution", "reach": 0, "dropout": 0, "steps_per_call": 8}
TOY_SETTINGS |= {"learning_rate": 0.02, "weight_decay": 0.1}
TOY_OPTIONS = ["--preset=small", *(f"--set={key}={value}" for key, value in TOY_SETTINGS.items())]


def make_cycles(count=24, steps=12, seed=0):
    """Return the press's table. `heat` has empty cells, and -999 stands for an unknown `torque`."""
    rng = np.random.default_rng(seed)
    cycle, tick = np.arange(count).repeat(steps), np.tile(np.arange(steps), count)
    drive, heat = rng.normal(size=(2, count * steps)).round(4)
    alloy = np.array(["brass", "steel", "zinc"])[cycle % 3]
    names = [f"c{seed}-{index:03}" for index in cycle]
    return pl.DataFrame(
        {
            "key": [f"{name}_{step}" for name, step in zip(names, tick, strict=True)],
            "cycle": names,
            "tick": tick,
            "operator": [f"op{index // 4}" for index in cycle],
            "alloy": alloy,
            "drive": drive,
            "heat": pl.Series(np.where(rng.random(len(heat)) < 0.1, np.nan, heat + 20)),
            "noise": 1.0 + cycle % 2,
            "force": (5000 + 1000 * drive + 500 * (alloy == "steel")).round(1),
            "torque": np.where(rng.random(len(heat)) < 0.1, -999, (300 * heat).round(1)),
            "wear": (drive / 1000).round(7),
        }
    ).fill_nan(None)


def make_recording(steps=600, seed=0):
    """Return the rig's table."""
    volts = np.random.default_rng(seed).normal(size=steps).round(4)
    speed = np.convolve(volts, 0.5 ** np.arange(8))[:steps].round(4)
    return pl.DataFrame({"time": np.arange(steps) / 100, "volts": volts, "speed": speed})


def make_shifts(count=24, steps=12, seed=0):
    """Return the pump's table. `alarm` and `power` are further targets: a class and a number."""
    rng = np.random.default_rng(seed)
    flow, heat, noise = rng.normal(size=(3, count * steps)).round(4)
    state = np.select([heat > 1, flow + 0.2 * noise < 0], ["fault", "idle"], "run")
    return pl.DataFrame(
        {
            "key": np.arange(count * steps) + 10_000 * seed,
            "shift": np.arange(count).repeat(steps) + 1000 * seed,
            "tick": np.tile(np.arange(steps), count),
            "flow": flow,
            "heat": heat,
            "state": pl.Series(state).scatter(np.arange(5, count * steps, 17), None),
            "alarm": np.where(heat + 0.5 * noise > 0.5, "yes", "no"),
            "power": (500 + 100 * flow).round(2),
        }
    )


def write_task(project, keys, path="task.toml"):
    """Write a task file, omitting the keys whose value is None."""

    def format_toml(value):
        if isinstance(value, dict):
            items = [f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items()]
            return f"{{ {', '.join(items)} }}"
        return json.dumps(value)

    lines = [f"{key} = {format_toml(value)}\n" for key, value in keys.items() if value is not None]
    (project / path).write_text("".join(lines))


def write_project(project, keys, train, answers):
    """Write the task, train.csv, answers.csv, and test.csv as the answers without the targets."""
    output_names = [*keys["targets"], *(keys.get("auxiliary") or [])]
    write_task(project, keys)
    project.write_table("data/train.csv", train)
    project.write_table("data/answers.csv", answers)
    project.write_table(
        "data/test.csv",
        pl.DataFrame(column for column in answers if column.name not in output_names),
    )
    return project


def write_press_project(project, **changes):
    return write_project(project, PRESS_TASK | changes, make_cycles(), make_cycles(6, seed=1))


def write_rig_project(project, **changes):
    return write_project(project, RIG_TASK | changes, make_recording(), make_recording(200, seed=1))


def write_pump_project(project, **changes):
    return write_project(project, PUMP_TASK | changes, make_shifts(), make_shifts(6, seed=1))
