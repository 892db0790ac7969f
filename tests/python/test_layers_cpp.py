"""The order of the folders of src/, read from their #include lines."""

import re
from pathlib import Path

SRC = Path(__file__).resolve().parents[2] / "src"

# A folder may include the public headers, itself, and the folders of earlier lines.
LAYERS = [
    {"core"},
    {"device", "trace"},
    {"memory"},
    {"ops"},
    {"pipeline"},
    {"queue", "readback", "sources", "table"},
    {"workers"},
]


def test_every_folder_has_a_layer():
    assert {path.name for path in SRC.iterdir()} == set().union(*LAYERS)


def test_a_folder_includes_only_those_of_earlier_layers():
    earlier = {"forebay"}
    wrong = []
    for layer in LAYERS:
        for folder in layer:
            files = list((SRC / folder).rglob("*.[ch]pp"))
            assert files, folder
            wrong += [
                f"{file.relative_to(SRC)} includes {name}"
                for file in files
                for name in re.findall(r'^\s*#\s*include "(.+)"', file.read_text(), re.MULTILINE)
                if name.partition("/")[0] not in earlier | {folder}
            ]
        earlier |= layer
    assert not wrong
