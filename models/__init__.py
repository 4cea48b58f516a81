"""Estimators and metrics, and the Keras layers and training loop that the couplets share."""
