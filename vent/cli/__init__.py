"""The command-line interface. Each command parses arguments, calls a function and prints a result.

Command docstrings and option help strings are the --help output, and generate docs/commands.md.
Commands import their dependencies when they run, so that --help loads neither polars nor numpy.
"""
