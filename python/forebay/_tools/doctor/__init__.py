"""`forebay doctor`: what this machine offers Forebay, and whether its GPU path works."""

import json
from collections.abc import Collection, Iterator

from ... import __version__
from . import checks, survey
from .findings import Finding, print_finding, summarise

JSON_VERSION = 1


def run(check: bool, as_json: bool, groups: Collection[str] = ()) -> bool:
    """Prints the report. False only if a check failed, or there was no GPU to check."""
    findings: list[Finding] = []
    for finding in _examine(check, groups):
        findings.append(finding)
        if not as_json:
            print_finding(finding)
    passed = all(finding.status != "failed" for finding in findings)
    if as_json:
        report = {"version": JSON_VERSION, "forebay": __version__}
        report |= {"passed": passed if check else None}
        print(json.dumps(report | {"findings": [each._asdict() for each in findings]}, indent=2))
    else:
        print(f"\n{summarise(findings, check, bool(survey.driver().gpus))}")
    return passed


def _examine(check: bool, groups: Collection[str]) -> Iterator[Finding]:
    survey.driver.cache_clear()
    for lines in survey.LINES:
        yield from lines()
    if check:
        yield from checks.run_all(len(survey.driver().gpus), groups)
