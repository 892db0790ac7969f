"""The repaired wheel, once installed."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

import forebay as fb

WHEEL = importlib.metadata.distribution("forebay")
FILES = [str(file) for file in WHEEL.files]

DECODE_BESIDE = """
import importlib, pathlib, sys
for name in sys.argv[2:]:
    importlib.import_module(name)
import numpy as np
from PIL import Image
import forebay as fb

coarse = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8)
Image.fromarray(coarse).resize((512, 512)).save(path := sys.argv[1], quality=95)
expected = np.asarray(Image.open(path)).transpose(2, 0, 1).astype(int)
if "torchvision" in sys.modules:
    assert np.abs(sys.modules["torchvision"].io.decode_image(path).numpy() - expected).max() <= 1
Image.open = None  # so Pillow cannot step in
with fb.Loader(fb.Images([path], 512), 1, device="cpu", framework="numpy") as loader:
    [(images, _)] = loader
assert np.abs(images[0] - expected).max() <= 1
"""


def test_it_is_the_package_that_is_imported():
    assert Path(WHEEL.locate_file("forebay/__init__.py")).samefile(fb.__file__)
    assert WHEEL.version == fb.__version__
    assert re.search(r"^Tag: .*-manylinux_", WHEEL.read_text("WHEEL"), re.MULTILINE)


def test_its_metadata_names_this_python():
    classifier = "Programming Language :: Python :: {}.{}".format(*sys.version_info)
    assert classifier in WHEEL.metadata.get_all("Classifier")


def test_it_has_types_and_benchmarks_and_nothing_for_development():
    wanted = "py.typed", "_native.pyi", "_tools/benchmarks/runner.py", "_tools/profile/page.js"
    assert {f"forebay/{name}" for name in wanted} <= {*FILES}
    assert [file for file in FILES if re.search(r"standin|\.(a|h|hpp|cpp|cmake)$", file)] == []


def test_it_bundles_libjpeg_alone():
    [library] = [file for file in FILES if file.startswith("forebay.libs/")]
    assert library.startswith("forebay.libs/libjpeg-")


@pytest.mark.parametrize("project", ["dlpack", "libjpeg-turbo", "nanobind", "nvtx", "robin-map"])
def test_it_carries_the_notices_of_the_code_that_it_holds(project):
    notices = [file for file in WHEEL.files if f".dist-info/licenses/{project}/" in str(file)]
    assert any("Copyright" in file.read_text() for file in notices)


@pytest.mark.parametrize(
    "order",
    ["PIL.Image forebay", "forebay PIL.Image", "torchvision forebay", "forebay torchvision"],
)
def test_images_decodes_with_the_bundled_libjpeg_beside_others(order, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_DEBUG", "bindings")
    monkeypatch.setenv("LD_DEBUG_OUTPUT", str(tmp_path / "bindings"))
    command = [sys.executable, "-c", DECODE_BESIDE, tmp_path / "a.jpg", *order.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    bound = set()
    for log in tmp_path.glob("bindings.*"):
        with log.open() as lines:
            for line in filter(lambda line: "symbol `jpeg_" in line, lines):
                bound.add(re.search(r"binding file (\S+) .* to (\S+) ", line).groups())
        log.unlink()
    ours = re.compile(r"/forebay/_native\.|/forebay\.libs/")
    assert any("/forebay/_native." in user for user, _ in bound)
    assert [
        pair for pair in bound if bool(ours.search(pair[0])) != bool(ours.search(pair[1]))
    ] == []
