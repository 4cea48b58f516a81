"""Blend selection, submission files, export and import of predictions, and Kaggle's API."""
