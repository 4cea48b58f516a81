"""The Keras Transformer as an estimator. Only `engine` and `epochs` import Keras eagerly."""
