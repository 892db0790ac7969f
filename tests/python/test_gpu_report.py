"""`make gpu-report`, with small commands in place of the build, the tests and the benchmarks."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from forebay._tools import benchmarks
from forebay._tools.doctor import checks
from support import eventually

TOOLS = Path(__file__).parents[2] / "tools"
sys.path.append(str(TOOLS))

from gpu_report import machine, main, parts, report, running  # noqa: E402
from gpu_report.main import Stage  # noqa: E402
from gpu_report.running import Part, Result, Runner  # noqa: E402

AMPLE_S = 150


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path, tmp_path, os.environ | {"PYTHONPATH": str(TOOLS)})


def shell(name, script="true", **options):
    return Part(name, ["sh", "-c", script], **options)


def run_stages(runner, setup, *stages):
    results = []
    stages = [Stage(each, 1) for each in stages]
    main.run_stages(runner, setup, stages, time.monotonic() + AMPLE_S, results.append)
    return {each.name: each for each in results}


def run_tests(runner, source):
    (runner.cwd / "test_it.py").write_text(source)
    [result] = runner.run([parts.tests("test_it.py", runner.logs, AMPLE_S)], AMPLE_S, 1)
    return result


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def test_the_plan_has_every_check_and_gpu_benchmark_and_what_is_timed_runs_alone(tmp_path):
    stages = [[part.name for part in stage.parts] for stage in main.plan(tmp_path, 570)]
    workloads = benchmarks.find_workloads().values()
    timed = [f"bench {each.name}" for each in workloads if any(x.on_gpu for x in each.cases)]
    timed += ["demo", "doctor transfers"]
    assert sorted(stage for stage in stages if len(stage) == 1) == sorted([x] for x in timed)
    [shared] = [stage for stage in stages if len(stage) > 1]
    assert {f"doctor {check.group}" for check in checks.CHECKS} <= {*shared, *timed}
    assert {"tests/device/test_prefetch_to_gpu.py", "tests/gpu/test_graphs.py"} <= {*shared}


def test_a_stages_parts_run_together_and_a_failure_holds_up_no_later_stage(runner):
    meet = "touch {}; until test -e {}; do sleep 0.02; done; touch {}.done; echo last words; exit 3"
    together = [shell(own, meet.format(own, other, own)) for own, other in ("ab", "ba")]
    later = shell("later", "test -e a.done -a -e b.done")
    results = run_stages(runner, [shell("build")], together, [later])
    assert [results[name].status for name in ("a", "b", "later")] == ["FAILED", "FAILED", "passed"]
    text = report.render(["a machine"], [*results.values()], simulated=False)
    for phrase in ("FAILED. Of 4 parts: 2 passed, 2 failed.", "exit status 3", "last words"):
        assert phrase in text
    assert not report.has_passed(results.values())


@pytest.mark.parametrize(
    ("broken", "reasons"),
    [
        ("build", ["needs the build", "needs the build", "needs no_such_module"]),
        ("start torch", ["", "needs a torch that can use the GPU", "needs no_such_module"]),
    ],
)
def test_a_part_that_lacks_what_it_needs_is_listed_as_not_run(runner, broken, reasons, monkeypatch):
    monkeypatch.setattr(machine, "is_installed", lambda module: module == "torch")
    setup = [shell(name, f"exit {int(name == broken)}") for name in ("build", "start torch")]
    needs = {"a": [], "b": ["torch"], "c": ["no_such_module"]}
    results = run_stages(runner, setup, [shell(name, needs=needs[name]) for name in needs])
    expected = [("not run" if reason else "passed", reason) for reason in reasons]
    assert [(results[name].status, results[name].detail) for name in needs] == expected


def test_time_that_a_stage_leaves_goes_to_the_later_ones(runner, monkeypatch):
    given = []
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    monkeypatch.setattr(runner, "run", lambda _parts, seconds, _jobs: given.append(seconds) or [])
    main.run_stages(runner, [], [Stage([shell("a")], weight) for weight in (2, 1, 1)], 100, print)
    assert given == [100, 50, 50, 100]


def test_a_part_that_outlasts_its_time_is_ended_and_does_not_pass(runner):
    [result] = runner.run([shell("hangs", "exec sleep 600", timeout_s=0.1)], AMPLE_S, 1)
    assert (result.status, result.detail) == ("UNFINISHED", "out of time")
    results = list(runner.run([shell("hangs", "exec sleep 600"), shell("waits")], 0.1, 1))
    assert [each.status for each in results] == ["UNFINISHED"] * 2
    assert not report.has_passed(results)


def test_ctrl_c_ends_a_part_that_ignores_it_with_its_children(runner, monkeypatch):
    monkeypatch.setattr(running, "STOP_TIMEOUT_S", 0.1)
    stubborn = shell("stubborn", "trap '' INT; sleep 600 & echo $!; touch ready; wait")
    waiter = shell("waiter", "until test -e ready; do sleep 0.02; done")
    results = runner.run([stubborn, waiter], AMPLE_S, 2)
    assert next(results).name == "waiter"
    runner.interrupted = True
    [result] = results
    assert (result.status, result.detail) == ("UNFINISHED", "interrupted")
    eventually(lambda: has_ended(result.output))


def test_only_a_test_that_ran_and_passed_is_counted_as_passed(runner, monkeypatch):
    monkeypatch.setattr(parts, "OPTIONAL", {"absent": "absent-package"})
    result = run_tests(
        runner,
        """
import pytest

@pytest.fixture
def racy():
    yield
    assert not "a race"

def test_passes(): pass
def test_races(racy): pass
def test_skips(): pytest.skip("no reason")
def test_needs_a_package(): import absent
def test_has_a_typo(): import abesnt
""",
    )
    assert (result.status, result.detail) == ("FAILED", "2 failed, 2 not run, 1 passed")
    assert "test_it.py::test_needs_a_package: needs absent-package" in result.not_run
    assert "a race" in result.output
    assert "abesnt" in result.output


def test_a_file_that_needs_a_missing_package_is_not_run(runner, monkeypatch):
    monkeypatch.setattr(parts, "OPTIONAL", {"absent": "absent-package"})
    result = run_tests(runner, "import absent")
    assert (result.status, result.not_run) == ("not run", ["test_it.py: needs absent-package"])
    assert "needs absent-package" in report.render([], [result], simulated=False)


@pytest.mark.parametrize(
    ("ending", "detail"),
    [
        ("os.kill(os.getpid(), 9)", "ended by signal 9; 1 passed, 1 unfinished, 1 not reached"),
        ("os._exit(0)", "it ended early; 1 passed, 1 unfinished, 1 not reached"),
        ("atexit.register(os._exit, 1)", "exit status 1; 3 passed"),
    ],
)
def test_a_crash_fails_the_file_and_loses_no_earlier_result(runner, ending, detail):
    source = f"import atexit, os\ndef test_a(): pass\ndef test_b(): {ending}\ndef test_c(): pass"
    result = run_tests(runner, source)
    assert (result.status, result.detail) == ("FAILED", detail)


def test_a_check_that_the_doctor_skips_is_not_run():
    output = "ok       jax     0.10\nskipped  jax check           jax sees no NVIDIA GPU\n\nFine."
    result = Result("doctor jax", "passed", output=output)
    parts.doctor("jax").interpret(result)
    assert (result.status, result.detail) == ("not run", "jax sees no NVIDIA GPU")


def test_all_that_is_missing_is_named_at_once_and_nothing_runs(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(machine, "START_DRIVER", "print('cuInit returned 100')")
    for finder in ("_programs", "_in_packages"):
        monkeypatch.setattr(machine, finder, lambda *_: iter(()))
    monkeypatch.setattr(machine, "_cuda_headers", lambda *_: None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main.main(["--output", str(tmp_path / "report.md")]) == 2
    complaint = capsys.readouterr().err
    wanted = "returned 100", "C++20", "cmake>=", "ninja", "nanobind>=", "cuda-runtime", "nvtx"
    assert all(each in complaint for each in (*wanted, "tvm-ffi", "PYTHONPATH=carried"))
    assert not list(tmp_path.iterdir())


def test_headers_are_found_in_a_carried_folder_unless_too_old(monkeypatch, tmp_path):
    files = {
        "nvidia/cu13/include/cudaTypedefs.h": "",
        "torch/include/ATen/dlpack.h": "struct DLManagedTensor;",
        "tvm_ffi/include/dlpack/dlpack.h": "struct DLManagedTensorVersioned;",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        machine._cuda_headers("cuda_runtime", "cudaTypedefs.h") == tmp_path / "nvidia/cu13/include"
    )
    assert machine._dlpack_header() == tmp_path / "tvm_ffi/include/dlpack/dlpack.h"


def test_the_file_is_written_after_each_part_and_a_rehearsal_says_so(monkeypatch, tmp_path):
    output = tmp_path / "new/report.md"
    stages = [Stage([shell("copies", f"cp {output} {tmp_path}/early")], 1), Stage([shell("x")], 1)]
    monkeypatch.setattr(main, "FOLDER", tmp_path)
    monkeypatch.setattr(main, "plan", lambda *_: stages)
    monkeypatch.setattr(machine, "find_toolchain", lambda: machine.Toolchain("cmake", []))
    monkeypatch.setattr(machine, "is_simulated", lambda: True)
    monkeypatch.setattr(parts, "build", lambda *_: shell("build"))
    monkeypatch.setattr(parts, "start_torch", lambda: shell("start torch"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main.main(["copies", "--output", str(output)]) == 0
    assert "UNFINISHED. Of 3 parts: 2 passed, 1 unfinished." in (tmp_path / "early").read_text()
    for phrase in (report.REHEARSAL, "Nothing failed. Of 3 parts: 3 passed.", "numpy"):
        assert phrase in output.read_text()
