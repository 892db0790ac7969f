"""Forebay's own `__dlpack__`, for host memory. tests/consumers has the device's side."""

import threading

import numpy as np
import pytest
import torch

import capsules
from forebay import _native

FLOAT32 = 2, 32


@pytest.fixture
def exported():
    memory = _native.pooled_memory("test", 2 * 3 * 4 * 4)
    array = np.ndarray((2, 3, 4), np.float32, memory)
    array.flat = range(24)
    return _native.Export(memory, array.shape, FLOAT32), array


@pytest.mark.parametrize(
    ("max_version", "kind"),
    [(None, capsules.Legacy), ((0, 8), capsules.Legacy), ((1, 0), capsules.Versioned)],
)
def test_a_capsule_is_versioned_only_if_the_consumer_can_read_that(exported, max_version, kind):
    managed = capsules.consume(exported[0].__dlpack__(max_version=max_version))
    tensor = managed.tensor
    assert type(managed) is kind
    assert (tensor.data % 256, tensor.byte_offset, list(tensor.device)) == (0, 0, [1, 0])
    assert (tensor.shape[:3], tensor.strides[:3]) == ([2, 3, 4], [12, 4, 1])
    capsules.release(managed)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("copy", [None, False, True])
def test_a_copy_is_a_copy_and_nothing_else_is(exported, library, copy):
    export, array = exported
    imported = library.from_dlpack(export, copy=copy)
    assert np.array_equal(imported, array)
    array[:] = -1
    assert bool((imported == -1).all()) is not bool(copy)


def test_a_copy_says_that_it_is_one(exported):
    for copy in (False, True):
        managed = capsules.consume(exported[0].__dlpack__(max_version=(1, 2), copy=copy))
        assert (list(managed.version), managed.flags) == ([1, 0], 2 * copy)
        capsules.release(managed)


def test_a_capsule_frees_itself_only_if_nobody_took_it(exported):
    export = exported[0]
    capsule = export.__dlpack__()
    assert export.is_lent()
    del capsule
    assert not export.is_lent()

    managed = capsules.consume(export.__dlpack__())
    assert export.is_lent()
    foreign = threading.Thread(target=capsules.release, args=(managed,))
    foreign.start()
    foreign.join()
    assert not export.is_lent()


def test_what_it_cannot_do_is_refused_in_the_words_of_the_protocol(exported):
    with pytest.raises(BufferError, match="another device"):
        exported[0].__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="host memory has no stream"):
        exported[0].__dlpack__(stream=1)
    with pytest.raises(ValueError, match="too small"):
        _native.Export(_native.pooled_memory("test", 8), (3,), FLOAT32)
