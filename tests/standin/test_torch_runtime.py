"""The CUDA build of PyTorch runs over the stand-in, and its races are caught."""

import subprocess
import sys
import threading
import zlib
from pathlib import Path

import pytest

import standin

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs torch's CUDA build")


@pytest.fixture(autouse=True, params=["late", "random"])
def schedule(request):
    standin.reset()
    if request.param == "random":
        standin.schedule_random(7)
    yield
    standin.drain()
    found = standin.violations()
    standin.reset()
    assert found == []


def read(tensor):
    """Enqueues a stand-in training step over the tensor on the current stream."""
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    return standin.step(stream, tensor.data_ptr(), tensor.nbytes)


def crc(tensor):
    return zlib.crc32(tensor.numpy().tobytes())


def only_violation():
    (violation,) = standin.violations()
    return violation


def test_torch_sees_two_devices():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == 2
    assert "stand-in" in torch.cuda.get_device_name(1)
    assert torch.empty(4, device="cuda:1").device == torch.device("cuda:1")


def test_values_survive_every_kind_of_copy():
    host = torch.arange(1000.0)
    first = host.cuda().clone()
    second = torch.empty_like(first).copy_(first).to("cuda:1")
    assert torch.equal(second.cpu(), host)
    assert second[17].item() == 17


def test_a_step_checksums_as_zlib_does():
    host = torch.arange(1003).to(torch.uint8)
    assert standin.step_result(read(host.cuda())) == crc(host)


def test_pinned_memory_is_recognised_and_not_staged():
    host = torch.arange(8.0)
    pinned = host.pin_memory()
    assert pinned.is_pinned()
    assert not host.is_pinned()
    pinned.cuda(non_blocking=True)
    assert standin.count("h2d_bytes") == pinned.nbytes
    assert standin.count("pageable_copies") == 0


def test_a_pinned_dataloader_delivers_its_batches():
    data = torch.arange(64.0).reshape(16, 4)
    loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, pin_memory=True)
    batches = [batch.cuda(non_blocking=True) for batch in loader]
    assert torch.equal(torch.cat([batch.cpu() for batch in batches]), data)


def test_an_event_completes_only_once_the_gate_before_it_opens():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    gate = standin.gate()
    end.record()
    assert not any(end.query() for _ in range(10))
    opener = threading.Timer(0.02, standin.open, [gate])
    opener.start()
    torch.cuda.synchronize()
    opener.join()
    assert start.elapsed_time(end) > 0


def test_empty_cache_returns_device_memory():
    tensor = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    reserved, allocated = torch.cuda.memory_reserved(), standin.count("device_bytes")
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (64 << 20)
    assert standin.count("device_bytes") <= allocated - (64 << 20)


def test_a_full_device_raises_torchs_own_error():
    standin.set_device_memory(32 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 30, dtype=torch.uint8, device="cuda")


def test_a_kernel_fails_with_a_reason():
    with pytest.raises(RuntimeError, match="cannot run this kernel"):
        torch.arange(4.0).cuda() + 1


@pytest.mark.parametrize("waits", [True, False])
def test_using_a_side_streams_upload_needs_wait_stream(waits):
    host = torch.arange(256.0).pin_memory()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        batch = host.cuda(non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    ticket = read(batch)
    if waits:
        assert standin.step_result(ticket) == crc(host)
    else:
        assert "race: the read" in only_violation()


@pytest.mark.parametrize("records", [True, False])
def test_freeing_a_block_that_another_stream_reads_needs_record_stream(records):
    torch.cuda.empty_cache()
    host = torch.arange(256.0).pin_memory()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        batch = host.cuda(non_blocking=True)
    main.wait_stream(side)
    read(batch)
    if records:
        batch.record_stream(main)
    del batch
    with torch.cuda.stream(side):
        host.cuda(non_blocking=True)
    if not records:
        assert "race: the write" in only_violation()


def test_changing_a_pinned_tensor_during_its_upload_is_caught():
    host = torch.zeros(256).pin_memory()
    standin.hold_uploads(True)
    host.cuda(non_blocking=True)
    host += 1
    standin.hold_uploads(False)
    torch.cuda.synchronize()
    assert "changed before the copy ran" in only_violation()


def test_torch_sees_a_capture():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), standin.capturing(side.cuda_stream):
        assert torch.cuda.is_current_stream_capturing()


def test_using_one_device_leaves_the_other_without_a_context():
    script = """
import standin, torch
assert torch.cuda.device_count() == 2
assert not standin.context_active(0) and not standin.context_active(1)
torch.arange(4.0).to("cuda:1").cpu()
assert not standin.context_active(0) and standin.context_active(1)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(standin.__file__).parent, check=True)
