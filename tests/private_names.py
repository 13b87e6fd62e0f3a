"""Reads the private names of torch from `core/torch_private.py`, and finds what looks private in any source."""

import ast
import re
from pathlib import Path

import voxboost

HOME = Path(voxboost.__file__).parent / "core" / "torch_private.py"
LOOKUPS = {
    *("needed", "needed_name", "needed_variable", "optional", "optional_variable"),  # these take a path below `torch`
    *("needed_attribute", "unchecked_name"),  # and these a bare name
}
_WORD = re.compile(r"(?<![\w*])_[A-Za-z]\w*")


def declarations(tree):
    """Each call of a lookup: the lookup's name, and the node of the string that it is given."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (lookup := ast.unparse(node.func).removeprefix("torch_bindings.")) in LOOKUPS:
            yield lookup, node.args[lookup == "needed_attribute"]


def declared():
    """Each name, with its lookup."""
    return {text.value: lookup for lookup, text in declarations(ast.parse(HOME.read_text("utf-8")))}


def defined_in(tree):
    """The names of its classes, functions, members and global variables."""
    names = {node.name for node in ast.walk(tree) if isinstance(node, (ast.ClassDef, ast.FunctionDef))}
    names |= {node.attr for node in ast.walk(tree) if _is_member(node) and isinstance(node.ctx, ast.Store)}
    return names | {ast.unparse(node.targets[0]) for node in tree.body if isinstance(node, ast.Assign)}


def private_words(tree, members=()):
    """Those with a leading underscore in attributes, imports, keywords and strings, less `members` of `self`."""
    endings = {  # as in f"{kind}_pool", where the word begins earlier
        part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values[1:]
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            text = "" if _is_member(node) and node.attr in members else node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            text = "x" * (node in endings) + node.value
        elif isinstance(node, ast.ImportFrom):
            text = node.module
        elif isinstance(node, ast.alias):
            text = node.name
        else:
            text = node.arg if isinstance(node, ast.keyword) else ""
        yield from _WORD.findall(text or "")


def members_of_subclasses(tree):
    """What classes with a base define or assign. It would override a base's member of that name."""
    for kind in ast.walk(tree):
        if isinstance(kind, ast.ClassDef) and kind.bases:
            for node in ast.walk(kind):
                if isinstance(node, ast.FunctionDef) or _is_member(node):
                    yield node.attr if _is_member(node) else node.name


def _is_member(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")
