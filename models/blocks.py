"""The built-in blocks. Each is named after its recipe label, and is `f(x, present, recipe)`.

`x` is (sequences, steps, width), and `present` is (sequences, steps) and false for padding.
"""

from vent.models.backend import Tensor, keras, ops
from vent.models.config import ModelConfig
from vent.models.layers import (
    Attention,
    BidirectionalLSTM,
    CausalMask,
    FeedForward,
    ForwardLSTM,
    GatedFeedForward,
)

NORM_EPSILON = 1e-6  # of every normalization layer, as in the published block
KEY_STRIDE = 8  # The LSTM's state summarizes the steps between two attention keys.
KERNEL_SIZE = 5  # of the depthwise convolution, in steps
# The published block's attention key size, and the weights of its output and its input.
PUBLISHED_KEY_SIZE = 64
PUBLISHED_OUTPUT_WEIGHT = 0.7
PUBLISHED_INPUT_WEIGHT = 0.3


def lstm(x: Tensor, present: Tensor, recipe: ModelConfig) -> Tensor:
    """Apply an LSTM, attention to every KEY_STRIDE-th step, and a gated feed-forward layer.

    There is no normalization, which would discard the signal's amplitude. The last two layers are
    zero-initialized instead, which stabilizes early training.
    """
    attention = Attention(recipe.heads, stride=KEY_STRIDE, out_initializer="zeros")
    x += _apply_dropout(_apply_lstm(x, present, recipe), recipe)
    x += _apply_dropout(attention(x, _build_attention_mask(present, recipe, KEY_STRIDE)), recipe)
    return x + _apply_zero_init_feed_forward(x, recipe)


def lstm_ff(x: Tensor, present: Tensor, recipe: ModelConfig) -> Tensor:
    """Apply an LSTM, then a pre-norm, zero-initialized gated feed-forward layer."""
    x += _apply_dropout(_apply_lstm(x, present, recipe), recipe)
    return x + _apply_zero_init_feed_forward(normalised(x), recipe)


def lstm_attention(x: Tensor, present: Tensor, recipe: ModelConfig) -> Tensor:
    """Apply the two layers of `lstm_ff`, with pre-norm attention between them."""
    attention = Attention(recipe.heads, out_initializer="zeros")
    x += _apply_dropout(_apply_lstm(x, present, recipe), recipe)
    x += _apply_dropout(attention(normalised(x), _build_attention_mask(present, recipe)), recipe)
    return x + _apply_zero_init_feed_forward(normalised(x), recipe)


def recurrent(x: Tensor, present: Tensor, recipe: ModelConfig) -> Tensor:
    """Apply an LSTM, attention and a gated feed-forward layer, each with pre-norm."""
    x += _apply_dropout(_apply_lstm(normalised(x), present, recipe), recipe)
    x += _apply_dropout(
        Attention(recipe.heads)(normalised(x), _build_attention_mask(present, recipe)), recipe
    )
    return x + _apply_dropout(GatedFeedForward(recipe.feed_forward)(normalised(x)), recipe)


def convolution(x: Tensor, present: Tensor, recipe: ModelConfig) -> Tensor:
    """Apply a depthwise convolution, attention and a feed-forward layer, each with pre-norm."""
    masked_input = normalised(x) * ops.expand_dims(ops.cast(present, x.dtype), -1)
    padding = "same"
    if recipe.causal:
        masked_input = keras.layers.ZeroPadding1D((KERNEL_SIZE - 1, 0))(masked_input)
        padding = "valid"
    x += keras.layers.DepthwiseConv1D(KERNEL_SIZE, padding=padding)(masked_input)
    x += _apply_dropout(
        Attention(recipe.heads)(normalised(x), _build_attention_mask(present, recipe)), recipe
    )
    return x + _apply_dropout(FeedForward(recipe.feed_forward, "silu")(normalised(x)), recipe)


def published(x: Tensor, present: Tensor, recipe: ModelConfig) -> Tensor:
    """Apply post-norm attention and feed-forward layers, and average the result with `x`."""
    layers = keras.layers
    attention = layers.MultiHeadAttention(recipe.heads, PUBLISHED_KEY_SIZE)
    attention_output = attention(x, x, attention_mask=_build_attention_mask(present, recipe))
    y = layers.LayerNormalization(epsilon=NORM_EPSILON)(
        x + _apply_dropout(attention_output, recipe)
    )
    feed_forward_output = FeedForward(recipe.feed_forward, "gelu")(y)
    y = layers.LayerNormalization(epsilon=NORM_EPSILON)(
        y + _apply_dropout(feed_forward_output, recipe)
    )
    return PUBLISHED_OUTPUT_WEIGHT * y + PUBLISHED_INPUT_WEIGHT * x


def normalised(x: Tensor) -> Tensor:
    return keras.layers.RMSNormalization(epsilon=NORM_EPSILON)(x)


def _apply_lstm(x: Tensor, present: Tensor, recipe: ModelConfig) -> Tensor:
    return ForwardLSTM()(x) if recipe.causal else BidirectionalLSTM()(x, present)


def _apply_zero_init_feed_forward(x: Tensor, recipe: ModelConfig) -> Tensor:
    return _apply_dropout(GatedFeedForward(recipe.feed_forward, out_initializer="zeros")(x), recipe)


def _build_attention_mask(present: Tensor, recipe: ModelConfig, stride: int = 1) -> Tensor:
    """Return the boolean attention mask, which broadcasts to (sequences, steps, keys)."""
    if recipe.causal:
        return CausalMask(stride)(present)
    return ops.expand_dims(present if stride == 1 else present[:, ::stride], 1)


def _apply_dropout(x: Tensor, recipe: ModelConfig) -> Tensor:
    noise_shape = (1, None, None) if recipe.shared_dropout else None
    return keras.layers.Dropout(recipe.dropout, noise_shape)(x)
