import runpy
from pathlib import Path

from support import run_script

EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_learnt(output):
    words = output.split()
    assert float(words[-3]) < float(words[-6]) / 4


def test_the_jax_example_learns():
    # On one device. It never waits for a step, and with more CPU devices than cores XLA's queued
    # collectives can then deadlock, even on plain arrays. test_jax.py trains on four.
    script = f"import runpy; runpy.run_path({str(EXAMPLES / 'train_jax.py')!r}, None, '__main__')"
    assert_learnt(run_script(script, JAX_PLATFORMS="cpu"))


def test_the_tensorflow_example_learns(capsys):
    runpy.run_path(str(EXAMPLES / "train_tensorflow.py"), run_name="__main__")
    assert_learnt(capsys.readouterr().out)
