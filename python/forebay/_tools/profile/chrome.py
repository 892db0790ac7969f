"""A trace in Chrome's Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterator

from ... import _native
from .report import Report
from .timeline import rows_of
from .trace import Trace

ROWS_PER_RANK = 1 << 16  # so that ranks' files can be joined


def render(trace: Trace, report: Report) -> Iterator[str]:
    """In pieces."""
    summary = {
        "report": str(report),
        "bottleneck": report.bottleneck,
        "wait_fraction": report.wait_fraction,
        "possible_speedup": report.possible_speedup,
        "spans_left_out": trace.overwritten,
        "bytes_by_leaf": {
            pipeline.name: {leaf.path: round(leaf.bytes) for leaf in pipeline.leaves}
            for pipeline in trace.pipelines.values()
        },
    }
    yield f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(summary)}, "traceEvents": [\n'
    for index, event in enumerate(_events(trace)):
        yield (",\n" if index else "") + json.dumps(event, separators=(",", ":"))
    yield "\n]}\n"


def _events(trace: Trace) -> Iterator[dict[str, object]]:
    pid = 1 + trace.rank * ROWS_PER_RANK
    title = f"Forebay, rank {trace.rank}" if trace.world_size > 1 else "Forebay"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
    for tid, row in enumerate(rows_of(trace), pid + 1):
        place = {"pid": pid, "tid": tid}
        name = f"{row.group}: {row.label}" if row.group else row.label
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}
        yield {"ph": "M", "name": "thread_sort_index", **place, "args": {"sort_index": tid}}
        for begin, end, size, subject, _, kind in row.spans.tolist():
            event = {"ph": "X", "name": _native.SPAN_KINDS[kind], "cat": "forebay", **place}
            # Eighths of a microsecond add up exactly, so rounding makes no neighbours overlap.
            start, stop = ((time - trace.began) // 125 / 8 for time in (begin, end))
            event |= {"ts": start, "dur": stop - start}
            if size:
                event["args"] = {"bytes": size}
            elif subject and not row.group:
                event["args"] = {"pipeline": trace.pipeline(subject).name}
            yield event
