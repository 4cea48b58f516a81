"""Out-of-fold predictions, their scores and their blends."""
