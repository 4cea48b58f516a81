"""A block that mixes each base's hidden state with that of its partner in the base pair."""

import keras
import polars as pl
from keras import layers, ops

# The signed distance from a base to its partner; 0 if unpaired. An `augment` must not modify it.
offset = (pl.col("partner") - pl.col("position")).fill_null(0).alias("offset")


class Partner(layers.Layer):
    """Gathers the hidden state of each base's partner, or zeros for an unpaired base."""

    def call(self, x, offsets):
        """`x` and the result are (molecules, bases, width); `offsets` is (molecules, bases)."""
        molecule_count, base_count = ops.shape(offsets)
        partner_indices = ops.arange(base_count) + ops.cast(offsets, "int32")
        is_paired = ops.logical_and(offsets != 0, partner_indices < base_count)
        start_indices = base_count * ops.arange(molecule_count)[:, None]
        flat_indices = ops.where(is_paired, partner_indices, 0) + start_indices
        partner_states = ops.take(ops.reshape(x, (-1, x.shape[-1])), flat_indices, axis=0)
        return partner_states * ops.cast(is_paired, x.dtype)[..., None]


def apply_pair_block(x, present, recipe):
    """Return `x`, (molecules, bases, width), plus a residual computed from each base pair."""
    if not recipe.features[-1].endswith(":offset"):
        raise ValueError(
            f"the last of `features` must be pairs.py:offset; got {recipe.features[-1]}"
        )
    # The network's input tensor has the unscaled features, so the offsets are integers.
    source_inputs = keras.utils.get_source_inputs(x)
    (features,) = (tensor for tensor in source_inputs if tensor.name == "features")
    normalized = layers.RMSNormalization()(x)
    pair_states = layers.Concatenate()([normalized, Partner()(normalized, features[..., -1])])
    hidden_states = layers.Dense(recipe.width, "silu")(pair_states)
    residual = layers.Dense(recipe.width, kernel_initializer="zeros")(hidden_states)
    return x + layers.Dropout(recipe.dropout)(residual)
