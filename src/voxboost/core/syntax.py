"""Digests of what a function's source means. Comments, docstrings, annotations and formatting do not count.

`ast.dump` would not do, since its text changes with Python's version.
"""

import ast
import hashlib
from typing import Any

_IGNORED_FIELDS = ("annotation", "ctx", "returns", "type_comment")


def digest(source: str) -> str:
    """Of one definition, which may be indented."""
    module: Any = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    definition = module.body[0].body[0] if source[:1].isspace() else module.body[0]
    return hashlib.sha256(_spelled(definition).encode()).hexdigest()[:10]


def _spelled(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(_spelled(each) for each in node if not _does_nothing(each))}]"
    if isinstance(node, ast.JoinedStr):
        return "+".join(map(_spelled, _pieces(node)))
    if isinstance(node, ast.Delete) and len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple):
        return _spelled(ast.Delete(node.targets[0].elts))  # a formatter brackets a long list
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    # Empty fields are left out, because new versions of Python add some.
    fields = sorted((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
    spelled = (f"{name}={_spelled(value)}" for name, value in fields if value is not None and value != [])
    return f"{type(node).__name__}({','.join(spelled)})"


def _does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _pieces(node: ast.JoinedStr) -> list[Any]:
    """Text and fields by turns. Versions of Python split an f-string's text differently."""
    pieces: list[Any] = [""]
    for each in node.values:
        if isinstance(each, ast.Constant):
            pieces[-1] += each.value
        else:
            pieces += each, ""
    return pieces
