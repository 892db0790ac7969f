"""Each part of the Python package imports only those above it, so there is no cycle."""

import ast
from pathlib import Path

import forebay

PACKAGE = Path(forebay.__file__).parent
ORDER = [
    "_native",
    "_base",
    "_frameworks",
    "_tree",
    "_transfer",
    "_collate",
    "_sampling",
    "_sources",
    "_pipeline",
    "_prefetch",
    "_loader",
    "_queue",
    "_table",
    "_readback",
    "_integrations",
    "_tools",
]


def parts_imported_by(path):
    """Also inside functions, and for type checking."""
    package = ["forebay", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            start = package[: len(package) - level + 1] if level else []
            for name in node.names:
                whole = [*start, *(module.split(".") if module else ()), *name.name.split(".")]
                if whole[0] == "forebay":
                    yield whole[1] if len(whole) > 1 else "the package"


def test_every_private_part_has_its_place():
    found = {path.name.partition(".")[0] for path in PACKAGE.glob("_[a-z]*")}
    assert found == set(ORDER)


def test_each_part_imports_only_those_above_it():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {imported}"
        for place, part in enumerate(ORDER[:-1])  # the tools are programs, and may use anything
        for path in (PACKAGE / part).rglob("*.py")
        for imported in parts_imported_by(path)
        if imported not in ORDER[: place + 1]
    ]
    assert upward == []
