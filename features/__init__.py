"""Converts sequences to arrays, for any task: feature parts, their cache, and batches."""
