"""The Transformer encoder-decoder. All presets use these classes, with different settings.

Class names, sublayer attribute names, weight names and config keys are serialized in model.keras
and in checkpoints. Renaming them breaks stored models.
"""

import functools
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from vent.couplets import MAX_LINE_LENGTH
from vent.couplets.recipes import Recipe
from vent.couplets.vocabulary import PAD_ID, Vocabulary
from vent.models.backend import Tensor, keras, ops
from vent.models.layers import Attention, FeedForward
from vent.models.trainer import Network

KeyValues = tuple[Tensor, Tensor]  # keys and values, each (lines, heads, positions, head_size)


class EncoderOutput(NamedTuple):
    """The encoded source lines. Axis 0 of every tensor indexes the lines."""

    hidden_states: Tensor  # shape (lines, positions, width)
    source_mask: Tensor  # shape (lines, 1, positions); False at padding
    cross_key_values: list[KeyValues]  # one per decoder block; empty without cross-attention


@keras.saving.register_keras_serializable("vent")
class Block(keras.layers.Layer):
    """A Transformer block: self-attention, optional cross-attention, and a feed-forward layer."""

    def __init__(
        self,
        head_count: int,
        feed_forward_size: int,
        dropout_rate: float,
        pre_norm: bool,
        use_cross_attention: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pre_norm = pre_norm
        self.attention = Attention(head_count)
        self.cross = Attention(head_count) if use_cross_attention else None
        self.feed_forward = FeedForward(feed_forward_size, "relu")
        sublayer_count = 3 if use_cross_attention else 2
        self.norms = [build_norm_layer(pre_norm) for _ in range(sublayer_count)]
        self.dropout = keras.layers.Dropout(dropout_rate)

    def build(self, input_shape: tuple) -> None:
        for layer in (self.attention, self.cross, self.feed_forward, *self.norms):
            if layer is not None:
                layer.build(input_shape)

    def call(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        cross_key_values: KeyValues | None = None,
        source_mask: Tensor = None,
        cache: KeyValues | None = None,
        training: bool = False,
    ) -> tuple[Tensor, KeyValues]:
        """Return the output, `(lines, positions, width)`, and `cache` with the new positions."""

        def apply_pre_norm(norm_index: int, inputs: Tensor) -> Tensor:
            return self.norms[norm_index](inputs) if self.pre_norm else inputs

        def add_residual(norm_index: int, inputs: Tensor, sublayer_output: Tensor) -> Tensor:
            outputs = inputs + self.dropout(sublayer_output, training=training)
            return outputs if self.pre_norm else self.norms[norm_index](outputs)

        attention_input = apply_pre_norm(0, hidden_states)
        keys, values = self.attention.project_keys_and_values(attention_input)
        if cache is not None:
            cached_keys, cached_values = cache
            keys = ops.concatenate([cached_keys, keys], axis=2)
            values = ops.concatenate([cached_values, values], axis=2)
        attention_output = self.attention.attend(attention_input, keys, values, attention_mask)
        hidden_states = add_residual(0, hidden_states, attention_output)

        if self.cross is not None and cross_key_values is not None:
            attention_input = apply_pre_norm(1, hidden_states)
            attention_output = self.cross.attend(attention_input, *cross_key_values, source_mask)
            hidden_states = add_residual(1, hidden_states, attention_output)

        feed_forward_output = self.feed_forward(apply_pre_norm(-1, hidden_states))
        hidden_states = add_residual(-1, hidden_states, feed_forward_output)
        return hidden_states, (keys, values)


@keras.saving.register_keras_serializable("vent")
class CoupletModel(keras.Model):
    def __init__(
        self, settings: dict[str, Any], tokens: int, vocabulary: str, **kwargs: Any
    ) -> None:
        """Build all weights. The parameter names are the config keys in model.keras.

        Args:
            settings: The fields of a `Recipe`.
            tokens: The vocabulary size, including special tokens.
            vocabulary: The vocabulary fingerprint.
        """
        super().__init__(**kwargs)
        recipe = Recipe(**settings)
        self.recipe = recipe
        self.vocabulary_fingerprint = vocabulary

        embedding_shape = (tokens, recipe.width)
        embedding_initializer = keras.initializers.RandomNormal(stddev=recipe.width**-0.5)
        self.embeddings = self.add_weight(embedding_shape, embedding_initializer, name="embeddings")
        if not (recipe.aligned and recipe.tied):
            output_initializer = embedding_initializer if recipe.aligned else None
            self.classifier = self.add_weight(
                embedding_shape, output_initializer, name="classifier"
            )
        self.bias = self.add_weight((tokens,), "zeros", name="bias")

        build_block = functools.partial(
            Block, recipe.heads, recipe.feed_forward, recipe.dropout, pre_norm=recipe.aligned
        )
        self.encoder = [build_block(use_cross_attention=False) for _ in range(recipe.layers)]
        self.decoder = [
            build_block(use_cross_attention=recipe.cross_attention) for _ in range(recipe.layers)
        ]
        # A pre-norm model normalizes the encoder output and the decoder output.
        final_norm_count = 2 if recipe.aligned else 0
        self.last_norms = [build_norm_layer(pre_norm=True) for _ in range(final_norm_count)]
        self.dropout = keras.layers.Dropout(recipe.dropout)
        for layer in (*self.encoder, *self.decoder, *self.last_norms):
            layer.build((None, None, recipe.width))
        self.built = True

    @property
    def output_embeddings(self) -> Tensor:
        """The output projection of shape `(tokens, width)`; the input embeddings if tied."""
        return getattr(self, "classifier", self.embeddings)

    def get_config(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.recipe),
            "tokens": self.bias.shape[0],
            "vocabulary": self.vocabulary_fingerprint,
        }

    def call(self, inputs: tuple[Tensor, Tensor, Tensor], training: bool = False) -> Tensor:
        """Return logits of shape `(lines, positions, candidates)`.

        `inputs` contains the source ids and the decoder input ids, each `(lines, positions)`, and
        the candidate token ids, `(candidates,)`.
        """
        source_ids, decoder_input_ids, candidate_ids = inputs
        encoder_output = self.encode_source(source_ids, training)
        return self.decode_sequence(encoder_output, decoder_input_ids, candidate_ids, training)

    def encode_source(self, source_ids: Tensor, training: bool = False) -> EncoderOutput:
        """Run the encoder on `source_ids` of shape `(lines, positions)`."""
        source_mask = ops.not_equal(source_ids, PAD_ID)[:, None, :]
        hidden_states = self._embed_tokens(source_ids, 0, training)
        for block in self.encoder:
            hidden_states, _ = block(hidden_states, source_mask, training=training)
        if self.recipe.aligned:
            hidden_states = self.last_norms[0](hidden_states)
        cross_key_values = [
            block.cross.project_keys_and_values(hidden_states)
            for block in self.decoder
            if block.cross is not None
        ]
        return EncoderOutput(hidden_states, source_mask, cross_key_values)

    def decode_sequence(
        self,
        encoder_output: EncoderOutput,
        decoder_input_ids: Tensor,
        candidate_ids: Tensor | None,
        training: bool = False,
    ) -> Tensor:
        """Return logits of shape `(lines, positions, candidates)`, using a causal mask.

        If `candidate_ids` is None, all tokens are candidates.
        """
        positions = ops.arange(ops.shape(decoder_input_ids)[1])
        causal_mask = positions[None, None, :] <= positions[None, :, None]
        token_mask = ops.not_equal(decoder_input_ids, PAD_ID)[:, None, :]
        attention_mask = ops.logical_and(causal_mask, token_mask)
        hidden_states, _ = self._run_decoder(
            encoder_output, decoder_input_ids, 0, attention_mask, None, training
        )
        return self._compute_logits(hidden_states, candidate_ids)

    def decode_step(
        self,
        encoder_output: EncoderOutput,
        previous_ids: Tensor,
        position: Tensor,
        caches: list[KeyValues],
    ) -> tuple[Tensor, list[KeyValues]]:
        """Return the logits at `position`, `(lines, tokens)`, and the updated `caches`.

        `previous_ids` has shape `(lines,)` and contains the tokens at `position - 1`.
        """
        attention_mask = np.ones((1, 1, 1), bool)
        hidden_states, caches = self._run_decoder(
            encoder_output, previous_ids[:, None], position, attention_mask, caches
        )
        return self._compute_logits(hidden_states, None)[:, 0], caches

    def _run_decoder(
        self,
        encoder_output: EncoderOutput,
        decoder_input_ids: Tensor,
        start_position: Tensor,
        attention_mask: Tensor,
        caches: list[KeyValues] | None,
        training: bool = False,
    ) -> tuple[Tensor, list[KeyValues]]:
        """Return the hidden states, `(lines, positions, width)`, and each block's updated cache."""
        hidden_states = self._embed_tokens(decoder_input_ids, start_position, training)
        if self.recipe.aligned:
            end_position = start_position + ops.shape(decoder_input_ids)[1]
            hidden_states += encoder_output.hidden_states[:, start_position:end_position]
        updated_caches = []
        for block_index, block in enumerate(self.decoder):
            cross_key_values = None
            if encoder_output.cross_key_values:
                cross_key_values = encoder_output.cross_key_values[block_index]
            cache = caches[block_index] if caches else None
            hidden_states, cache = block(
                hidden_states,
                attention_mask,
                cross_key_values,
                encoder_output.source_mask,
                cache,
                training=training,
            )
            updated_caches.append(cache)
        if self.recipe.aligned:
            hidden_states = self.last_norms[1](hidden_states)
        return hidden_states, updated_caches

    def _embed_tokens(self, token_ids: Tensor, start_position: Tensor, training: bool) -> Tensor:
        """Return scaled embeddings plus positional encodings, as `(lines, positions, width)`."""
        width = self.recipe.width
        embeddings = ops.cast(ops.take(self.embeddings, token_ids, axis=0), self.compute_dtype)
        embeddings = embeddings * width**0.5
        positional_encodings = ops.convert_to_tensor(
            compute_positional_encodings(MAX_LINE_LENGTH + 1, width), self.compute_dtype
        )
        end_position = start_position + ops.shape(token_ids)[1]
        embeddings = embeddings + positional_encodings[start_position:end_position]
        return self.dropout(embeddings, training=training)

    def _compute_logits(self, hidden_states: Tensor, candidate_ids: Tensor | None) -> Tensor:
        """Project `hidden_states` to float32 logits of shape `(lines, positions, candidates)`."""
        weights = self.output_embeddings
        bias = self.bias
        if candidate_ids is not None:
            weights = ops.take(weights, candidate_ids, axis=0)
            bias = ops.take(bias, candidate_ids)
        logits = ops.einsum("lpw,tw->lpt", hidden_states, ops.cast(weights, hidden_states.dtype))
        return ops.cast(logits, "float32") + ops.cast(bias, "float32")


def build_network(recipe: Recipe, vocabulary: Vocabulary) -> Network:
    """Return a new model with its loss function. The embedding matrices are trained with Adam."""
    model = CoupletModel(asdict(recipe), len(vocabulary), vocabulary.fingerprint)
    adam_weights = [model.embeddings, model.output_embeddings]
    return Network(model, compute_cross_entropy, adam_only=adam_weights)


def build_norm_layer(pre_norm: bool) -> keras.layers.Layer:
    """Return RMS normalization if `pre_norm` is True, else layer normalization."""
    layer_class = keras.layers.RMSNormalization if pre_norm else keras.layers.LayerNormalization
    return layer_class(epsilon=1e-5)


@functools.cache
def compute_positional_encodings(position_count: int, width: int) -> np.ndarray:
    """Return `(position_count, width)` encodings: sines in even columns, cosines in odd columns."""
    timescales = 10000 ** (np.arange(0, width, 2) / width)
    angles = np.arange(position_count)[:, None] / timescales
    encodings = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
    return encodings.reshape(position_count, width).astype("float32")


def compute_cross_entropy(labels: tuple[Tensor, Tensor, Tensor], logits: Tensor) -> Tensor:
    """Return the mean cross-entropy over the unmasked positions.

    Args:
        labels: The targets as indices into the candidates, `(lines, positions)`; the loss mask,
            `(lines, positions)`; and the log importance weights, `(candidates, 1)`.
        logits: Shape `(lines, positions, candidates)`.
    """
    target_indices, loss_mask, log_weights = labels
    losses = ops.sparse_categorical_crossentropy(
        target_indices, logits + log_weights[:, 0], from_logits=True
    )
    loss_weights = ops.cast(loss_mask, "float32")
    return ops.sum(losses * loss_weights) / ops.maximum(ops.sum(loss_weights), 1.0)
