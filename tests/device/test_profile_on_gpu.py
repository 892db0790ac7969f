"""On a GPU the verdict rests on events in the loop's stream. All device times here are simulated,
and so long that the host's real ones cannot matter."""

import itertools
import json
import time

import numpy as np
import pytest
import torch
from steps import current_stream, noise, saw, step

import forebay as fb
import standin
from pace import at_any_pace, nap
from support import eventually

pytestmark = pytest.mark.standin

PIXELS = np.zeros((4, 3, 64, 64), np.uint8)


def on_gpu(source, **options):
    return fb.prefetch(source, "cuda", framework="torch", **options)


def train(batches, step_s):
    with fb.profile() as profile:
        for _ in batches:
            standin.busy(current_stream(), step_s)
    return profile


def slowly(count, delay_s):
    for _ in range(count):
        nap(delay_s)
        yield PIXELS


def text(report):
    return " ".join(str(report).split())


def spans(profile, folder, name):
    events = json.loads(profile.save(folder / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event["name"] == name]


@pytest.mark.parametrize("stream", [torch.cuda.default_stream, torch.cuda.Stream])
@at_any_pace
def test_a_host_that_waits_while_its_gpu_is_busy_is_not_starved(stream):
    with torch.cuda.stream(stream()):
        report = train(on_gpu(slowly(8, 0.03)), 60).report()
    assert (report.bottleneck, report.causes) == ("compute", ("compute_bound",))
    assert report.wait_fraction == 0
    assert "only because it runs ahead" in text(report)


@at_any_pace
def test_a_slow_source_starves_the_gpu():
    report = train(on_gpu(slowly(8, 0.05)), 0.001).report()
    assert (report.bottleneck, report.causes) == ("source", ("slow_source",))
    assert "The GPU waits" in text(report)


@pytest.mark.parametrize(
    ("dtype", "causes"),
    [(np.uint8, ("slow_transfer",)), (np.float32, ("slow_transfer", "float_images"))],
)
def test_a_slow_link_starves_the_gpu_although_the_host_never_waits(dtype, causes, tmp_path):
    batch = PIXELS.astype(dtype)
    standin.set_upload_rate(batch.nbytes / 400)
    profile = train(on_gpu([batch] * 8), 100)
    report = profile.report()
    assert (report.bottleneck, report.causes) == ("transfer", causes)
    assert report.possible_speedup == pytest.approx(4, rel=0.05)
    uploads = spans(profile, tmp_path, "upload")
    assert {each["args"]["bytes"] for each in uploads} == {batch.nbytes}
    assert uploads[1]["dur"] == pytest.approx(400e6, rel=0.05)


def test_the_pageable_fallback_is_named():
    fb.set_pinned_limit(0)
    batch = noise(0, 1 << 20)
    standin.set_upload_rate(batch.nbytes / 400)
    report = train(on_gpu([batch] * 6), 100).report()
    assert (report.bottleneck, report.causes[0]) == ("transfer", "pageable")


@pytest.mark.parametrize("is_older", [False, True], ids=["new", "older than the profile"])
@pytest.mark.parametrize("singly", [False, True], ids=["put_many", "put"])
def test_a_queue_on_a_slow_link_blames_the_transfer_with_uploads_from_before_the_first_get(
    is_older, singly
):
    def make():
        return fb.Queue(64, "cuda", framework="torch", batch_size=4, example=PIXELS[0])

    standin.set_upload_rate(PIXELS.nbytes / 400)
    older = make() if is_older else None
    with fb.profile() as profile, older or make() as queue:
        copies = standin.count("cuMemcpyHtoDAsync")
        samples = np.tile(PIXELS, (12, 1, 1, 1))
        if singly:
            for sample in samples:
                queue.put(sample)
        else:
            queue.put_many(samples)
        eventually(lambda: standin.count("cuMemcpyHtoDAsync") > copies)
        for _ in itertools.islice(queue.batches(), 12):
            standin.busy(current_stream(), 100)
    assert profile.report().bottleneck == "transfer"
    assert "upload 400 s" in text(profile.report())


def test_a_loop_that_uploads_for_itself_is_timed_on_the_gpu_that_it_uses():
    weights = torch.empty(8, device="cuda")
    loader = [torch.zeros(1 << 20)] * 6
    report = train(fb.watch(time.sleep(0.02) or batch for batch in loader), 60).report()
    assert (report.bottleneck, report.causes) == ("compute", ("compute_bound", "own_upload"))
    del weights


def test_profiling_changes_no_byte_and_never_waits_for_the_stream():
    standin.schedule_random(1)
    batches = [noise(seed, 200_000) for seed in range(4)]
    with fb.profile() as profile:
        gate = standin.gate(current_stream())
        tickets = list(map(step, on_gpu(batches, depth=4)))
        assert profile.report().steps == 0
        standin.open(gate)
    assert all(map(saw, tickets, batches))
    assert profile.report().steps == 3


def test_a_graph_that_is_being_captured_gets_no_event():
    batches = iter(fb.watch(itertools.repeat(torch.empty(8, device="cuda"))))
    with fb.profile(), torch.cuda.stream(torch.cuda.Stream()):
        next(batches), next(batches)
        records = standin.count("cuEventRecord")
        assert records > 0
        with standin.capturing(current_stream()):
            next(batches), next(batches)
        assert standin.count("cuEventRecord") == records


def test_readbacks_have_spans(tmp_path):
    with fb.profile() as profile:
        for batch in on_gpu([PIXELS] * 3):
            fb.readback(batch).result()
    sizes = [each["args"]["bytes"] for each in spans(profile, tmp_path, "readback")]
    assert sizes == [PIXELS.nbytes] * 3
