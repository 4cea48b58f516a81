"""Estimators that predict each step from its own row of features."""
