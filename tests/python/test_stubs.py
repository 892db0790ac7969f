import ast
from pathlib import Path

from forebay import _native

STUB = ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text())


def declared(scope):
    for node in scope.body:
        if isinstance(node, ast.AnnAssign):
            yield node.target.id, node
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield node.name, node


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stub_declares_what_the_extension_has_and_no_more():
    in_stub, in_extension = public(dict(declared(STUB))), public(vars(_native))
    for name, node in declared(STUB):
        if isinstance(node, ast.ClassDef) and name in in_extension:
            in_stub |= {f"{name}.{member}" for member in public(dict(declared(node)))}
            in_extension |= {f"{name}.{member}" for member in public(vars(getattr(_native, name)))}
    assert "Lane.close" in in_stub
    assert in_stub == in_extension
