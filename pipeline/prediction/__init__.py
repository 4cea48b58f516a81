"""Predicting new tables with trained runs."""
