"""Hashes of source code. Trust decisions depend on them, so they are cryptographic."""

import ast
import hashlib
import json
from typing import Any


def hash_json(value: Any) -> str:
    """Return the SHA-256 hex digest of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_files(files: dict[str, bytes]) -> dict[str, str]:
    """Return the SHA-256 hex digest of each file's content, by path."""
    return {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}


def compute_source_identity(module_name: str, attribute_name: str, files: dict[str, bytes]) -> str:
    """Return a hash of the syntax trees, which ignores comments, docstrings and formatting."""
    try:
        trees = {path: _serialize_ast(ast.parse(source.decode())) for path, source in files.items()}
        return hash_json([module_name, attribute_name, trees])
    except (SyntaxError, ValueError, RecursionError):  # The source may require a newer Python.
        return hash_json([module_name, attribute_name, hash_files(files)])


def _serialize_ast(node: Any) -> Any:
    """Convert `node` to JSON values, omitting docstrings and empty fields.

    Newer Python versions add empty fields, which must not change the hash.
    """
    if isinstance(node, list):
        return [_serialize_ast(item) for item in node if not _is_constant_statement(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {}
    for name, value in ast.iter_fields(node):
        if value is not None:
            serialized_value = _serialize_ast(value)
            if serialized_value:
                fields[name] = serialized_value
    return [type(node).__name__, fields]


def _is_constant_statement(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
