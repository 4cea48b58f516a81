"""The public training, loading and scoring functions. Keras is imported after input validation."""

from collections.abc import Mapping
from pathlib import Path

from vent.couplets.corpus import read_corpus
from vent.couplets.download import fetch_public_corpus
from vent.couplets.metrics import Metrics, evaluate_model
from vent.couplets.recipes import PRESETS, Recipe, resolve_recipe
from vent.couplets.store import (
    FORMAT_VERSION,
    ModelRecord,
    SavedModel,
    open_finished_model,
    open_model_store,
    serialize_metadata,
)
from vent.couplets.vocabulary import Vocabulary
from vent.couplets.writer import CoupletWriter, DecodingOptions
from vent.models.config import add_implied_warmup
from vent.runtime.deadline import Deadline, TimeLimit, parse_time_limit
from vent.runtime.settings import (
    diff_settings,
    get_choice,
    override_settings,
    parse_setting_overrides,
    validate_int,
)
from vent.storage.fingerprints import compute_fingerprint
from vent.storage.store import MAX_SEED, validate_name
from vent.storage.workspace import OptionalDirectory, Workspace


def train_couplets(
    corpus: Path | str | None = None,
    *,
    preset: str | None = None,
    settings: Mapping[str, object] | None = None,
    name: str | None = None,
    seed: int | None = None,
    time_limit: TimeLimit = None,
    encoding: str = "utf-8",
    work: OptionalDirectory = None,
) -> SavedModel:
    """Train a couplet model, or resume the stored model that has the same name or arguments.

    Args:
        corpus: A directory with in.txt and out.txt, or a file of pairs. Defaults to the public
            corpus, which is downloaded to the cache.
        preset: "small" (default), "large" or "published".
        settings: Overrides for the preset's settings.
        name: The name of the model to create or resume.
        seed: The random seed for weight initialization and shuffling.
        time_limit: Seconds, or a duration such as "30m". The learning rate schedule is scaled to
            end within it.
        encoding: The text encoding of the corpus.
        work: The workspace directory that stores the models. Defaults to $VENT_WORK, or work/.

    Example:
        model = api.train_couplets(time_limit="30m")
        print(model.name, model.perplexity())
    """
    deadline = Deadline.from_time_limit(time_limit)
    time_limit_seconds = parse_time_limit(time_limit)
    workspace = Workspace.resolve(work)
    if name is not None:
        name = validate_name(name)
    if seed is not None:
        seed = validate_int("seed", seed, 0, MAX_SEED)
    overrides = parse_setting_overrides(Recipe(), add_implied_warmup(dict(settings or {})))
    preset_name = preset or "small"
    preset_recipe = get_choice(PRESETS, preset_name, "preset")
    model_store = open_model_store(workspace)
    if name is not None and model_store.contains(name):
        keep_labels = model_store.open(name).keep_corpus_labels
    else:
        keep_labels = False
        override_settings(
            preset_recipe, overrides
        )  # Validate the settings before downloading the corpus.

    corpus_path = _resolve_corpus_path(corpus, workspace, "train")
    full_corpus = read_corpus(corpus_path, encoding, keep_labels=keep_labels)
    training_corpus, validation_corpus = full_corpus.split_train_validation()

    if name is None or not model_store.contains(name):
        character_count = sum(map(len, full_corpus.first_lines))
        recipe = resolve_recipe(
            preset_recipe, overrides, character_count, has_time_limit=bool(time_limit_seconds)
        )
        training_lines = training_corpus.first_lines + training_corpus.second_lines
        vocabulary = Vocabulary.from_lines(training_lines, recipe.vocabulary)
        model_seed = seed or 0
        non_default_settings = diff_settings(recipe, Recipe())
        model_key = compute_fingerprint(
            full_corpus.fingerprint, model_seed, non_default_settings, time_limit_seconds
        )
        record = ModelRecord(
            format=FORMAT_VERSION,
            key=model_key,
            preset=preset_name,
            recipe=recipe,
            seed=model_seed,
            data_fingerprint=full_corpus.fingerprint,
            vocabulary=vocabulary.fingerprint,
        )
        metadata_files = serialize_metadata(record, vocabulary)
        name = model_store.create(name or record.default_name, metadata_files).name

    saved_model = model_store.open(name)
    requested_settings = {"preset": preset, "seed": seed} | overrides
    model_store.check_resumable(
        saved_model, full_corpus.fingerprint, "a different corpus", requested_settings
    )
    from vent.couplets.training import train_model

    train_model(saved_model, training_corpus, validation_corpus, deadline)
    return saved_model


def couplet_writer(
    name: SavedModel | str | None = None, *, work: OptionalDirectory = None
) -> CoupletWriter:
    """Return a writer for the stored model `name`, or for the newest finished model by default.

    The writer has the methods `write`, `write_many` and `write_heads`.

    Example:
        writer = api.couplet_writer()
        print(writer.write("晚风摇树树还挺"), writer.write("细雨润红花", first=True))
    """
    return CoupletWriter(open_finished_model(Workspace.resolve(work), name))


def score_couplets(
    corpus: Path | str | None = None,
    *,
    name: SavedModel | str | None = None,
    beam: int | None = None,
    tones: str = "classical",
    encoding: str = "utf-8",
    work: OptionalDirectory = None,
) -> Metrics:
    """Return a model's perplexity, BLEU, and rates of rule and tone compliance on `corpus`.

    See `train_couplets` and `CoupletWriter.write` for the arguments. `corpus` defaults to the test
    split of the public corpus.

    Example:
        api.score_couplets().bleu_4
    """
    options = DecodingOptions(beam=beam, tones=tones)
    writer = couplet_writer(name, work=work)
    corpus_path = _resolve_corpus_path(corpus, Workspace.resolve(work), "test")
    return evaluate_model(writer, read_corpus(corpus_path, encoding), options)


def _resolve_corpus_path(corpus: Path | str | None, workspace: Workspace, split_name: str) -> Path:
    """Return `corpus` as a path, or the public corpus's `split_name` directory if it is None."""
    if corpus is None:
        return fetch_public_corpus(workspace) / split_name
    return Path(corpus)
