import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["train_jax.py", "train_tensorflow.py"])
def test_the_example_learns(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    words = capsys.readouterr().out.split()
    assert float(words[-3]) < float(words[-6]) / 4
