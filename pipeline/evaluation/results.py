"""The base class of results, whose public field names use the task's metric and sequence noun."""

from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from vent.pipeline.tasks.task import Task
from vent.runtime.display import Displayable

# Maps each field whose documented name uses the default task's terms to that name.
PUBLIC_NAMES = {
    "exact_fraction": "matched",
    "uses_side_input": "with_matches",
    "has_embedded_side_input": "holds_matches",
    "score_without_side_input": "score_without_matches",
    "side_input_usage": "matching",
}
SCORE_FIELDS = ("score", "final_score", "score_without_side_input")  # values of the task's metric


@dataclass(frozen=True)
class Result(Displayable):
    """Each field has a public name as an alias, which is also its key in the JSON output.

    The public name replaces "sequence" with the task's noun. A score is also public by the name of
    the task's metric, as `final_score` is by `final_rmse`, and adds `greater_is_better`. Each entry
    of a field named `by` is a public field too: `by["site"]` becomes `by_site`.
    """

    task: Task = field(repr=False, compare=False)

    def get_public_fields(self) -> dict[str, Any]:
        """Return the field values by public name, excluding the fields with `repr=False`."""
        public_fields: dict[str, Any] = {}
        for result_field in fields(self):
            if not result_field.repr:
                continue
            value = getattr(self, result_field.name)
            if result_field.metadata.get("inline"):
                public_fields |= value
            elif result_field.name == "by":
                public_fields |= {f"by_{key}": rows for key, rows in value.items()}
            else:
                public_name = get_public_name(self.task, result_field.name)
                public_fields[public_name] = value
                if result_field.name in SCORE_FIELDS:
                    public_fields[public_name.replace("score", self.task.metric)] = value
        if public_fields.keys() & SCORE_FIELDS:
            public_fields["greater_is_better"] = self.task.scorer.greater_is_better
        return public_fields

    def __getattr__(self, name: str) -> Any:
        if "task" in vars(self):  # It is absent while an instance is being copied or unpickled.
            public_fields = self.get_public_fields()
            if name in public_fields:
                return public_fields[name]
        for field_name, documented_name in PUBLIC_NAMES.items():
            if name == documented_name and field_name in vars(self):
                return vars(self)[field_name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


def get_public_name(task: Task, name: str) -> str:
    """Return the public name of a field or an argument, as `Result` describes it."""
    return PUBLIC_NAMES.get(name, name).replace("sequence", task.noun)


def resolve_argument(task: Task, name: str, value: Any, extra_kwargs: dict[str, Any]) -> Any:
    """Return the argument that `extra_kwargs` has under the public name of `name`, or else `value`.

    Raises TypeError if `extra_kwargs` has any other key.
    """
    public_name = get_public_name(task, name)
    unexpected_names = extra_kwargs.keys() - {public_name}
    if unexpected_names:
        raise TypeError(f"Unexpected keyword argument {min(unexpected_names)!r}.")
    return extra_kwargs.get(public_name, value)


def convert_to_json(value: Any) -> Any:
    """Return `value` with its results and dataclasses as dicts, and its paths as strings."""
    if isinstance(value, Result):
        return convert_to_json(value.get_public_fields())
    if is_dataclass(value):
        field_names = [value_field.name for value_field in fields(value)]
        return {name: convert_to_json(getattr(value, name)) for name in field_names}
    if isinstance(value, dict):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return str(value) if isinstance(value, Path) else value
