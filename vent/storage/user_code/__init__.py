"""Capturing, storing, trusting and loading the user-defined parts of a recipe.

A part in a file is stored as source, with the local modules that it imports. A part that is passed
as an object, such as a function from a notebook cell, is stored as a pickle. Stored code runs only
if this user has trained with it or has passed --trust-code.
"""
