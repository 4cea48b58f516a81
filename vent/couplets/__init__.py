"""The Chinese couplet checker, and the training and inference code of the couplet model."""

MAX_LINE_LENGTH = 64  # in characters, for model inputs and outputs; the checker has no limit
MAX_BEAM_WIDTH = 256  # upper bound of the `beam` and `top` arguments
