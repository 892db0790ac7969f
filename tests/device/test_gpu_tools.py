"""What is meant for a real GPU runs over the stand-in too: doctor, benchmarks and test suite."""

import json
import os
import subprocess
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest

import forebay as fb
import standin
from forebay import _benchmarks, _gpus
from forebay._benchmarks import model, report, worker
from forebay._cli import main
from forebay._doctor import checks, frameworks, tables, transfers

pytestmark = pytest.mark.standin

WORKLOADS = _benchmarks.find_workloads()
CASES = [(name, case) for name, each in WORKLOADS.items() for case in each.cases if case.on_gpu]
ALL_OK = {"delivery": "ok", "readback": "ok", "table": "ok"}


def statuses(findings):
    return {finding.name: finding.status for finding in findings}


def test_the_doctor_checks_each_gpu_and_labels_simulated_times(monkeypatch, capsys):
    monkeypatch.setattr(checks, "CHECKS", checks.CHECKS[:1])
    assert main(["doctor", "--check", "--json"]) == 0
    found = {each["name"]: each for each in json.loads(capsys.readouterr().out)["findings"]}
    assert found["driver"]["facts"]["gpus"] == 2
    for gpu in ("cuda:0", "cuda:1"):
        assert found[f"{gpu} bytes"]["status"] == found[f"{gpu} overlap"]["status"] == "ok"
        for way in ("pinned", "pageable", "Forebay"):
            assert "simulated" in found[f"{gpu} {way}"]["text"]


@pytest.mark.parametrize("seed", [None, 1])
def test_the_doctors_own_work_has_no_race(seed):
    if seed:
        standin.schedule_random(seed)
    assert statuses(transfers.check(0))["bytes"] == "ok"
    assert statuses(frameworks.check(0, "torch")) == ALL_OK


def test_the_doctor_notices_a_readback_that_takes_no_snapshot(monkeypatch):
    class Late(Future):
        def __array__(self, *_, **__):
            return self.result().cpu().numpy()

    def by_reference(tensor):
        future = Late()
        future.set_result(tensor)
        return future

    monkeypatch.setattr(fb, "readback", by_reference)
    assert statuses(frameworks.check(0, "torch")) == ALL_OK | {"readback": "failed"}


def test_the_doctor_notices_wrong_rows_and_a_kernel_that_cannot_read_the_host():
    assert tables.check("torch", "cuda:0", lambda rows: rows.cpu().numpy()[::-1]).status == "failed"
    assert standin.count("kernel_host_bytes") > 0
    standin.fail("cuMemHostRegister", 801, times=-1)
    assert tables.check("torch", "cuda:0", lambda rows: rows.cpu().numpy()).status == "warning"


def test_the_doctor_notices_a_driver_that_will_not_pin():
    standin.fail("cuMemHostAlloc", 2, times=-1)
    assert statuses(transfers.check(0))["pinned"] == "warning"


@pytest.mark.parametrize(("name", "case"), CASES, ids=[case.title for _, case in CASES])
def test_every_contender_of_a_gpu_benchmark_delivers_the_same_data(name, case, capsys):
    results, fingerprints = {}, []
    for contender in case.contenders:
        meter = worker.Meter(case, contender)
        fingerprints.append(meter.check()["fingerprints"])
        results[contender.name] = model.Result(False, [model.Timing(**meter.time())])
    assert fingerprints[0]
    assert all(each == fingerprints[0] for each in fingerprints)
    report.print_title(WORKLOADS[name], case)
    report.print_results(case, results, {})
    printed = capsys.readouterr().out
    assert _gpus.SIMULATED in printed
    assert printed.count("not judged") == len(case.targets)


def test_a_gpu_benchmarks_process_sees_the_gpu(capsys):
    workload = WORKLOADS["gpu-readback"]
    case = replace(workload.cases[0], contenders=workload.cases[0].contenders[:1])
    assert _benchmarks.run([replace(workload, cases=[case])], 1)
    assert "\n  no logging" in capsys.readouterr().out


def test_the_suite_for_hardware_runs_what_it_can_and_deselects_the_rest():
    folder = Path(__file__).parent
    wanted = "parameters_and_subclasses or during_capture or waits_nor or may_span or gpu_array"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rA", "-k"]
    command += [f"{wanted} or may_change_stream", folder / "test_readback_on_gpu.py"]
    done = subprocess.run(
        [*command, folder / "test_prefetch_to_gpu.py"],
        capture_output=True,
        text=True,
        env=os.environ | {"FOREBAY_TEST_GPU": "1", "STANDIN_DEVICES": "1"},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    ran = [line for line in done.stdout.splitlines() if line.startswith("PASSED")]
    assert len(ran) == 7
    assert "skipped" not in done.stdout
