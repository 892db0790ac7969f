"""`forebay profile` runs a script as Python would, and reports however it ends."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from forebay._tools import cli

LOOP = """
import os, sys, time
import forebay as fb

def slowly():
    for _ in range(5):
        time.sleep(0.02)
        yield 0

def train():
    for _ in fb.watch(slowly()):
        pass
"""


def start(folder, script, *arguments, options=()):
    (folder / "train.py").write_text(script)
    command = [sys.executable, "-m", "forebay", "profile", *options, "train.py", *arguments]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, stdout=pipe, stderr=pipe, text=True)


def test_a_script_with_a_stock_loader_needs_no_change(tmp_path):
    (tmp_path / "beside.py").write_text("DELAY_S = 0.05")
    script = """
        import os, sys, time
        assert "torch" not in sys.modules
        import beside, torch

        class Photos(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                time.sleep(beside.DELAY_S)
                return torch.zeros(3, 700, 700), index

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(Photos(), num_workers=1)
            print([int(y) for _, y in loader], sys.argv, sys.modules["__main__"].Photos is Photos)
            os.chdir("/")
    """
    outputs = ["-o", "a.html", "--output", "a.json"]
    process = start(tmp_path, textwrap.dedent(script), "-o", "--", "-h", options=outputs)
    out, err = process.communicate(timeout=150)
    assert process.returncode == 0, err
    assert out == "[0, 1, 2, 3, 4, 5] ['train.py', '-o', '--', '-h'] True\n"
    assert err.count("The source is the bottleneck") == 1
    assert "DataLoader(Photos, 6 samples, 1 worker)" in err
    assert "Images travel as float32" in err
    assert f"Saved {tmp_path / 'a.html'}" in err
    assert json.loads((tmp_path / "a.json").read_text())["otherData"]["bottleneck"] == "source"


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("train(); sys.exit(7)", 7, ""),
        ("train(); sys.exit('gave up')", 1, "gave up"),
        ("train(); raise OSError('no disk')", 1, 'recent call last):\n  File "{}", line 13'),
        ("import threading; threading.Thread(target=train).start()", 0, ""),
        ("with fb.profile() as own: train()\nassert own.report().steps == 4", 0, ""),
    ],
)
def test_it_reports_and_keeps_the_status_however_the_script_ends(tmp_path, ending, status, said):
    process = start(tmp_path, LOOP + ending)
    _, err = process.communicate(timeout=60)
    assert process.returncode == status
    assert said.format(tmp_path / "train.py") in err
    assert "The source is the bottleneck" in err
    assert (tmp_path / "forebay-profile.html").exists()


def test_it_reports_after_ctrl_c(tmp_path):
    ending = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        train()
        print(flush=True)
        for _ in range(1000):
            time.sleep(0.05)
    """
    process = start(tmp_path, LOOP + textwrap.dedent(ending))
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130
    assert err.index("KeyboardInterrupt") < err.index("The source is the bottleneck")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no script to run"),
        (["absent.py"], "cannot read the script 'absent.py': No such file"),
        (["-o", "absent/x.html", "train.py"], "cannot write"),
        (["-o", "x.txt", "train.py"], "names no known format"),
    ],
)
def test_a_mistake_is_found_before_the_script_runs(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("raise SystemExit('it ran')")
    assert cli.main(["profile", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("forebay profile: ")
    assert message in line
    assert os.listdir(tmp_path) == ["train.py"]
