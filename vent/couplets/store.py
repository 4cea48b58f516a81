"""Persistence of couplet models. docs/files.md specifies the format, which must stay readable."""

import math
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vent.couplets.errors import UnfinishedModelError, VocabularyMismatchError
from vent.couplets.recipes import Recipe
from vent.couplets.vocabulary import Vocabulary
from vent.models.persistence import read_history
from vent.runtime.display import Displayable, DisplayElement, TextTable
from vent.runtime.errors import format_command
from vent.runtime.settings import override_settings
from vent.storage import store
from vent.storage.fingerprints import compute_checksum
from vent.storage.records import explain_read_errors, read_record, serialize_record
from vent.storage.workspace import Workspace

FORMAT_VERSION = 2
FORMAT_1_BEAM_WIDTH = 4  # default beam width of the release that wrote format 1
# Test perplexity of preset `small` on the public corpus after 30 minutes on 2 cores, as reported
# in docs/performance.md.
REFERENCE_PERPLEXITY = 42


@dataclass(frozen=True, kw_only=True)
class ModelRecord(store.Record):
    """The content of model.json: the recipe and all other inputs that determine the model."""

    recipe: Recipe
    vocabulary: str  # vocabulary fingerprint


@dataclass(frozen=True, repr=False)
class SavedModel(Displayable):
    """A model directory with its parsed metadata. The weights are loaded by `Decoder`."""

    directory: Path
    record: ModelRecord
    vocabulary: Vocabulary
    default_beam_width: int = 16
    keep_corpus_labels: bool = False  # True if training started on lines that include their labels

    @classmethod
    def from_directory(cls, directory: Path) -> "SavedModel":
        """Read and validate model.json and vocabulary.txt in `directory`."""
        recovery_hint = format_recovery_hint(directory)
        record_path = directory / "model.json"
        with explain_read_errors(record_path, recovery_hint):
            fields = read_record(record_path, FORMAT_VERSION)
            is_format_1 = fields["format"] == 1
            if is_format_1:
                fields = _migrate_format_1(fields, record_path)
            fields["recipe"] = override_settings(Recipe(), dict(fields["recipe"]))
            record = ModelRecord(**fields)

        vocabulary_path = directory / "vocabulary.txt"
        with explain_read_errors(vocabulary_path, recovery_hint):
            vocabulary = Vocabulary(vocabulary_path.read_text(encoding="utf-8").replace("\n", ""))
        if vocabulary.fingerprint != record.vocabulary:
            raise VocabularyMismatchError(
                f"{vocabulary_path} does not match the vocabulary fingerprint in model.json. "
                f"{recovery_hint}",
                path=vocabulary_path,
            )

        model = cls(directory, record, vocabulary)
        if is_format_1:
            # Restore the format 1 defaults, so that answers and corpus fingerprints are unchanged.
            return replace(model, default_beam_width=FORMAT_1_BEAM_WIDTH, keep_corpus_labels=True)
        return model

    def __repr__(self) -> str:
        status = "finished" if self.finished else "unfinished"
        return f"<Couplet model {self.name}, {status}>"

    def get_display_elements(self) -> list[DisplayElement]:
        perplexity = self.perplexity()
        if perplexity is None:
            return [f"Model {self.name} is unfinished."]
        columns = {"model": self.name, "validation perplexity": format_perplexity(perplexity)}
        return [TextTable.from_mapping(columns), *format_reference_comparison(perplexity)]

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def finished(self) -> bool:
        return self.model_path.exists()

    def perplexity(self) -> float | None:
        """Return the final validation perplexity, or None if training is unfinished."""
        if not self.finished:
            return None
        with explain_read_errors(self.history_path, format_recovery_hint(self.directory)):
            return read_history(self.history_path)[-1]["perplexity"]

    @property
    def model_path(self) -> Path:
        """The path of model.keras. The file is written last, so it marks a completed training."""
        return self.directory / "model.keras"

    @property
    def history_path(self) -> Path:
        return self.directory / "history.csv"

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "checkpoint.npz"


def open_model_store(workspace: Workspace) -> store.Store[SavedModel]:
    return store.Store(workspace.couplets, "model", SavedModel.from_directory)


def serialize_metadata(record: ModelRecord, vocabulary: Vocabulary) -> dict[str, bytes]:
    """Return the initial files of a model directory, keyed by file name."""
    return {
        "model.json": serialize_record(asdict(record)),
        "vocabulary.txt": "\n".join(vocabulary.characters).encode(),
    }


def open_finished_model(workspace: Workspace, name: SavedModel | str | None) -> SavedModel:
    """Return the finished model `name`, or the newest finished model if `name` is None."""
    model_store = open_model_store(workspace)
    if name is None:
        train_command = format_command("couplet train", time_limit="30m")
        return model_store.open_newest(
            lambda model: model.finished,
            "finished model",
            f"Run {train_command} to download a corpus and train a model.",
        )
    model = model_store.open(name)
    if not model.finished:
        resume_command = format_command("couplet train", name=model.name)
        raise UnfinishedModelError(
            f"Model {model.name} is unfinished. Resume training with {resume_command} and the "
            "original corpus argument, if any.",
            model_name=model.name,
        )
    return model


def format_perplexity(perplexity: float) -> str:
    """Format `perplexity` with one decimal place, or describe the cause if it is NaN."""
    if math.isnan(perplexity):
        return "unknown, as no character of those second lines is in the training pairs"
    return f"{perplexity:.1f}"


def format_reference_comparison(perplexity: float) -> list[str]:
    """Return messages that compare `perplexity` with REFERENCE_PERPLEXITY; empty for NaN."""
    if math.isnan(perplexity):
        return []
    ratio = perplexity / REFERENCE_PERPLEXITY
    messages = [
        f"The documented model reaches {REFERENCE_PERPLEXITY} on the public corpus, in 30 minutes "
        f"on 2 cores. Lower is better, and this one's is {ratio:.1f} times that."
    ]
    if ratio > 2:
        messages.append("Expect poor answers. Train a new model for longer, or on more pairs.")
    return messages


def format_recovery_hint(directory: Path) -> str:
    """Return the recovery instructions for a missing or corrupt file in `directory`."""
    return f"Restore the file from a backup, or delete {directory} and retrain the model."


def _migrate_format_1(fields: dict[str, Any], record_path: Path) -> dict[str, Any]:
    """Convert the fields of a format 1 record to the current schema.

    Format 1 has no `key` or `created` field, and ignores `warmup` if `schedule` is "restarts".
    """
    if fields["recipe"]["schedule"] == "restarts":
        fields["recipe"]["warmup"] = 0
    corpus_fingerprint = fields.pop("corpus")
    return fields | {
        "key": compute_checksum(repr((fields, corpus_fingerprint)).encode()),
        "data_fingerprint": corpus_fingerprint,
        "created": datetime.fromtimestamp(record_path.stat().st_mtime, UTC).isoformat(),
        "versions": {},
    }
