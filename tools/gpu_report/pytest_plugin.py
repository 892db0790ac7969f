"""Records each test's outcome as it comes, so that a crash or a hang loses none.

Each line of the file `$FOREBAY_TEST_OUTCOMES` is a JSON list: the test, its outcome, and a text.
A later line for the same test replaces an earlier one.
"""

import json
import os

import pytest


def _record(test: str, outcome: str, text: str = "") -> None:
    with open(os.environ["FOREBAY_TEST_OUTCOMES"], "a") as file:
        print(json.dumps([test, outcome, text]), file=file)


def pytest_deselected(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("standin"):
            _record(item.nodeid, "for the stand-in")
        elif gpus := item.get_closest_marker("gpus"):
            _record(item.nodeid, "skipped", f"needs {gpus.args[0]} GPUs")
        else:
            _record(item.nodeid, "skipped", "needs a real GPU")


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        _record(item.nodeid, "not reached")


def pytest_runtest_logstart(nodeid: str) -> None:
    _record(nodeid, "started")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _record(report.nodeid, report.outcome, report.longreprtext)


_not_passed: set[str] = set()


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """A test has passed only once its teardown has, which is where races are reported."""
    if report.nodeid in _not_passed:
        return
    if not report.passed:
        _not_passed.add(report.nodeid)
        _record(report.nodeid, report.outcome, f"{report.longreprtext}\n{report.capstderr}".strip())
    elif report.when == "teardown":
        _record(report.nodeid, "passed")
