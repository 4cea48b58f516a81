"""Stored runs: their format, creation, listing and removal."""
