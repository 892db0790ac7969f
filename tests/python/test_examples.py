import re
from pathlib import Path

from support import run_script

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name):
    return run_script(
        f"import runpy; runpy.run_path({str(EXAMPLES / name)!r}, run_name='__main__')"
    )


def test_training_on_digits_gives_the_same_losses_as_without_forebay():
    output = run_example("train_digits.py")
    first, last = map(float, re.search(r"loss: (\S+) at first, (\S+) at last", output).groups())
    assert last < first / 2
    assert output.endswith("same losses as without Forebay: True")


def test_training_from_a_queue_sees_every_sample_with_its_label():
    assert run_example("train_from_queue.py") == "400 steps on cpu, last loss 0.000000"
