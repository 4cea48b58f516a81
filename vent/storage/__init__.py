"""Persistence: atomic writes, file locks, fingerprints and the store of runs."""
