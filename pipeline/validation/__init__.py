"""Folds, leaks between them, and whether their score holds for a test table."""
