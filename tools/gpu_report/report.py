"""The report's text, in Markdown."""

from collections.abc import Iterable, Sequence

from .running import Result

MAX_OUTPUT_CHARACTERS = 60_000  # for each part
REHEARSAL = "**This is a rehearsal over a simulated driver. No time or result here is a GPU's.**"


def has_passed(results: Iterable[Result]) -> bool:
    return all(each.status in ("passed", "not run") for each in results)


def verdict(results: Sequence[Result]) -> str:
    statuses = [each.status for each in results]
    counts = [
        f"{statuses.count(status)} {status.lower()}"
        for status in ("passed", "FAILED", "UNFINISHED", "not run")
        if status in statuses
    ]
    word = next((each for each in ("FAILED", "UNFINISHED") if each in statuses), "Nothing failed")
    return f"{word}. Of {len(results)} parts: {', '.join(counts)}."


def render(machine: Sequence[str], results: Sequence[Result], simulated: bool) -> str:
    rows = ["| Part | Result | Seconds | Details |", "|---|---|--:|---|"]
    rows += [f"| {x.name} | {x.status} | {x.seconds:.0f} | {x.detail} |" for x in results]
    blocks = ["# Forebay's GPU report", *[REHEARSAL] * simulated, verdict(results), "\n".join(rows)]
    blocks += ["## Machine", _verbatim("\n".join(machine))]
    if not_run := [line for each in results for line in each.not_run]:
        blocks += ["## Tests that were not run", _verbatim("\n".join(not_run))]
    for each in sorted(results, key=lambda result: has_passed([result])):
        if each.output:
            blocks += [f"## {each.name}: {each.status}", _verbatim(each.output)]
    return "\n\n".join(blocks) + "\n"


def _verbatim(text: str) -> str:
    if (excess := len(text) - MAX_OUTPUT_CHARACTERS) > 0:
        half = MAX_OUTPUT_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess} characters left out]\n{text[-half:]}"
    return f"````text\n{text}\n````"
