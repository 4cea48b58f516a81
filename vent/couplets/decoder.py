"""Batched inference with a saved model, using a key-value cache."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vent.couplets.beam_search import (
    Answer,
    NextTokenScorer,
    SamplingConfig,
    TokenAttributes,
    pad_and_stack,
    search_answers,
)
from vent.couplets.constraints import LineConstraints
from vent.couplets.model import CoupletModel, EncoderOutput, KeyValues, build_network
from vent.couplets.store import SavedModel, format_recovery_hint
from vent.couplets.text import simplify_text
from vent.couplets.vocabulary import BOS_ID, FIRST_LINE_BOS_ID, PAD_ID, SPECIAL_TOKENS, UNK_ID
from vent.models.backend import IS_JAX, CompiledFunction, Tensor, keras, ops
from vent.models.persistence import read_keras_config
from vent.models.trainer import build_seeded_network
from vent.models.weights import WeightShapeError, load_keras_weights
from vent.runtime.errors import CorruptionError
from vent.runtime.progress import show_progress
from vent.storage.records import OwnershipError, explain_read_errors

MAX_BATCH_ROWS = 768  # upper bound on lines * beam_width in one batch
BACKWARD_SCORE_WEIGHT = 0.5  # weight of log P(source | answer) in the reranking score


class Decoder:
    """Loads a saved model and generates answers with it."""

    def __init__(self, saved_model: SavedModel) -> None:
        self.model = _load_model(saved_model)
        self._vocabulary = saved_model.vocabulary
        self._scorer_factory = CachedScorerFactory(self.model)
        self._attributes_by_tone_system: dict[str, TokenAttributes] = {}

    def get_token_attributes(self, tone_system: str) -> TokenAttributes:
        """Return the token attributes for `tone_system`, computing them on first use."""
        if tone_system not in self._attributes_by_tone_system:
            token_attributes = TokenAttributes.from_vocabulary(self._vocabulary, tone_system)
            self._attributes_by_tone_system[tone_system] = token_attributes
        return self._attributes_by_tone_system[tone_system]

    def generate_answers(
        self,
        line_constraints: Sequence[LineConstraints],
        beam_width: int,
        tone_system: str,
        temperature: float = 0,
        seed: int | None = None,
    ) -> list[list[Answer]]:
        """Return the answers for each element of `line_constraints`, in input order."""
        sampling = SamplingConfig(temperature, np.random.default_rng(seed)) if temperature else None
        should_rerank = beam_width > 1 and sampling is None and self.model.recipe.first_lines > 0
        batch_size = max(1, MAX_BATCH_ROWS // beam_width)
        line_count = len(line_constraints)
        # Sorting by length minimizes the padding in each batch.
        sorted_indices = sorted(
            range(line_count), key=lambda index: len(line_constraints[index].source_line)
        )
        answers_by_index: dict[int, list[Answer]] = {}
        with show_progress("Writing") as update_progress:
            for start_index in range(0, line_count, batch_size):
                batch_indices = sorted_indices[start_index : start_index + batch_size]
                batch = [line_constraints[index] for index in batch_indices]
                source_ids = self.encode_lines([constraints.source_line for constraints in batch])
                scorer = self._scorer_factory.build_scorer(source_ids)
                token_attributes = self.get_token_attributes(tone_system)
                answers = search_answers(batch, scorer, token_attributes, beam_width, sampling)
                if should_rerank:
                    answers = self._rerank_answers(batch, source_ids, answers)
                answers_by_index.update(zip(batch_indices, answers, strict=True))
                update_progress(len(answers_by_index) / line_count)
        return [answers_by_index[index] for index in range(line_count)]

    def compute_logits(self, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
        """Return `CoupletModel.call(inputs)` as an array of `(lines, positions, candidates)`."""
        return ops.convert_to_numpy(self.model(inputs))

    def encode_lines(self, lines: Sequence[str]) -> np.ndarray:
        """Return padded encoder input ids of shape `(lines, max_length)`."""
        return pad_and_stack([self._encode_line(line) for line in lines], PAD_ID)

    def _encode_line(self, line: str) -> np.ndarray:
        """Encode each character as its original or simplified form, whichever is more frequent."""
        original_ids = self._vocabulary.encode_text(line)
        simplified_ids = self._vocabulary.encode_text(simplify_text(line))
        # Token ids are in descending order of corpus frequency.
        is_more_frequent = (simplified_ids != UNK_ID) & (simplified_ids < original_ids)
        return np.where((original_ids == UNK_ID) | is_more_frequent, simplified_ids, original_ids)

    def _rerank_answers(
        self,
        batch: list[LineConstraints],
        source_ids: np.ndarray,
        answers_by_line: list[list[Answer]],
    ) -> list[list[Answer]]:
        """Add `BACKWARD_SCORE_WEIGHT * log P(source | answer)` to each score, and sort again.

        This penalizes generic answers, which assign a low probability to any specific source line.
        `source_ids` has shape `(lines, positions)`.
        """
        answer_counts = [len(answers) for answers in answers_by_line]
        line_indices = np.repeat(np.arange(len(batch)), answer_counts)
        answer_lines = [answer.line for answers in answers_by_line for answer in answers]
        score_next_tokens = self._scorer_factory.build_scorer(self.encode_lines(answer_lines))
        # The backward pass generates the source line, so it uses the opposite start token.
        start_ids = np.array(
            [BOS_ID if constraints.is_first_line else FIRST_LINE_BOS_ID for constraints in batch],
            np.int32,
        )

        row_indices = np.arange(len(line_indices))
        previous_ids = start_ids[line_indices]
        backward_scores = np.zeros(len(line_indices))
        for position, target_ids in enumerate(source_ids[line_indices].T):
            log_probabilities = score_next_tokens(row_indices, previous_ids, position)
            target_scores = log_probabilities[row_indices, target_ids]
            backward_scores += np.where(target_ids >= len(SPECIAL_TOKENS), target_scores, 0)
            previous_ids = target_ids

        score_increments = iter((BACKWARD_SCORE_WEIGHT * backward_scores).tolist())
        reranked_answers = []
        for answers in answers_by_line:
            rescored_answers = [
                Answer(answer.line, answer.score + next(score_increments)) for answer in answers
            ]
            reranked_answers.append(sorted(rescored_answers, key=lambda answer: -answer.score))
        return reranked_answers


class CachedScorerFactory:
    """Builds `NextTokenScorer` functions that decode incrementally with a key-value cache."""

    def __init__(self, model: CoupletModel) -> None:
        self._model = model
        # Eager execution overhead dominates single-line latency, so the step is compiled. On JAX it
        # stays eager, because the growing cache shape would force recompilation at each position.
        self._step_function = self._run_step if IS_JAX else CompiledFunction(self._run_step)

    def build_scorer(self, source_ids: np.ndarray) -> NextTokenScorer:
        """Encode `source_ids` of shape `(lines, positions)`, and return a stateful scorer."""
        recipe = self._model.recipe
        encoder_output = self._model.encode_source(ops.convert_to_tensor(source_ids))
        line_indices = np.arange(len(source_ids))  # source line index of each row
        cache_shape = (len(source_ids), recipe.heads, 0, recipe.width // recipe.heads)
        empty_tensor = ops.zeros(cache_shape, self._model.compute_dtype)
        caches = [(empty_tensor, empty_tensor) for _ in range(recipe.layers)]

        def score_next_tokens(
            parent_indices: np.ndarray, previous_ids: np.ndarray, position: int
        ) -> np.ndarray:
            nonlocal encoder_output, caches, line_indices
            # Rows of the same source line have identical encoder outputs, so the gather is needed
            # only if `line_indices` changes.
            if not np.array_equal(line_indices[parent_indices], line_indices):
                encoder_output = _gather_rows(encoder_output, parent_indices)
            line_indices = line_indices[parent_indices]
            log_probabilities, caches = self._step_function(
                (), encoder_output, caches, parent_indices, previous_ids, np.int32(position)
            )
            return ops.convert_to_numpy(log_probabilities)

        return score_next_tokens

    def _run_step(
        self,
        _fixed_inputs: tuple,
        encoder_output: EncoderOutput,
        caches: list[KeyValues],
        parent_indices: Tensor,
        previous_ids: Tensor,
        position: Tensor,
    ) -> tuple[Tensor, list[KeyValues]]:
        """Return log probabilities of shape `(rows, tokens)`, and the updated caches.

        `_fixed_inputs` is unused: `compiled` reserves the first argument for fixed-shape inputs.
        """
        caches = _gather_rows(caches, parent_indices)
        logits, caches = self._model.decode_step(encoder_output, previous_ids, position, caches)
        return ops.log_softmax(logits), caches


def _load_model(saved_model: SavedModel) -> CoupletModel:
    """Build the model from its recipe, and load its weights from model.keras."""
    record = saved_model.record
    model_path = saved_model.model_path
    network_factory = functools.partial(build_network, record.recipe, saved_model.vocabulary)
    model: CoupletModel = build_seeded_network(
        network_factory, 0, bfloat16=record.recipe.bfloat16
    ).model
    with explain_read_errors(model_path, format_recovery_hint(saved_model.directory)):
        if read_keras_config(model_path)["vocabulary"] != saved_model.vocabulary.fingerprint:
            raise OwnershipError
        try:
            load_keras_weights(model, model_path)
        except WeightShapeError as error:
            raise CorruptionError(
                f"The weights in {model_path} do not match the recipe in model.json: {error}."
                f"{record.describe_library_changes()}",
                path=model_path,
            ) from None
    return model


def _gather_rows(tensors: Any, row_indices: Tensor) -> Any:
    """Select `row_indices` along axis 0 of every tensor in the nested structure `tensors`."""
    return keras.tree.map_structure(lambda tensor: ops.take(tensor, row_indices, axis=0), tensors)
