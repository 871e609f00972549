"""Take the credentials out of a class's source: its attributes' values and its defaults."""

import ast
from typing import Any

from kerchive.snapshot import paths
from kerchive.state.redaction import Redactor


def redact(definition: ast.ClassDef, redactor: Redactor, where: str) -> None:
    """Change the literals in place. A method's local variables are code, and stay as they are."""

    def public(name: str, node: Any) -> Any:
        try:
            value = ast.literal_eval(node)
        except (ValueError, TypeError):
            return node
        stored = redactor.named(name, value, paths.join(where, name))
        return node if stored is value else ast.parse(repr(stored), mode="eval").body

    classes = [node for node in ast.walk(definition) if isinstance(node, ast.ClassDef)]
    in_class_bodies = {statement for cls in classes for statement in cls.body}
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Attribute):
                node.value = public(target.attr, node.value)
            elif isinstance(target, ast.Name) and node in in_class_bodies:
                node.value = public(target.id, node.value)
        elif isinstance(node, ast.arguments):
            names = [argument.arg for argument in (*node.posonlyargs, *node.args)]
            node.defaults = list(map(public, names[-len(node.defaults) :], node.defaults))
            keywords = [argument.arg for argument in node.kwonlyargs]
            node.kw_defaults = list(map(public, keywords, node.kw_defaults))
