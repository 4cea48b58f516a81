"""Parsing of users' settings, and construction of a recipe's feature set."""
