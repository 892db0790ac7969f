"""open_npy reads what np.load reads, refuses what it cannot, and can spare the page cache."""

import gc
import itertools
import os
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import forebay as fb
from loading import Made, load
from support import cached_share

either_cache = pytest.mark.parametrize("page_cache", [True, False])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.npy"


def numbers(shape, dtype="i4"):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


def assert_epoch(file, array, size=7, **options):
    dataset = fb.Arrays(file, np.arange(len(array)))
    with fb.Loader(dataset, size, shuffle=True, device="cpu", **options) as loader:
        for rows, ids in loader:
            assert rows.dtype.isnative
            assert rows.flags.c_contiguous
            assert np.array_equal(rows, array[ids])


@either_cache
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f4", ">f8", ">c8", ">c16", ">g"])
def test_any_order_and_byte_order_reads_as_np_load_does(path, page_cache, order, dtype):
    for shape in [(30,), (30, 5), (30, 2, 3, 4), (9, 1500), (30, 0), (0, 4), (1, 1)]:
        np.save(path, array := np.asarray(numbers(shape, dtype), order=order))
        file = fb.open_npy(path, page_cache)
        assert (file.shape, len(file), file.dtype) == (shape, shape[0], array.dtype.name)
        assert (file.path, file.page_cache) == (str(path), page_cache)
        assert np.array_equal(file, array)
        assert_epoch(file, array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_format_is_read(path, version):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, numbers((5, 3)), version)
    assert_epoch(fb.open_npy(path), numbers((5, 3)))


@either_cache
@pytest.mark.parametrize("dtype", ["U3", ">U3", "S5", "M8[s]", ">m8[s]", ">i2,<f8"])
def test_strings_dates_and_records_can_be_indexed(path, page_cache, dtype):
    np.save(path, array := np.asfortranarray(numbers((6, 2), dtype)))
    assert np.array_equal(fb.open_npy(path, page_cache)[[4, 1]], array[[4, 1]])


RECORDS = {
    "names outside Latin-1": [("温度", "f4"), ("a\\é\n😀", "i8")],
    "names in Latin-1": [("é", "f4")],
    "nested and big-endian": [("a", [("b", ">i2", (2, 3)), ("c", ">U2")]), ("t", ">M8[s]")],
    "padded": np.dtype("u1,f8,u1", align=True),
    "titles": [(("a title", "a"), "i4")],
    "a huge header": [(f"column {i}", "u1") for i in range(5000)],
}


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("kind", RECORDS)
def test_any_records_are_read(path, kind):
    np.save(path, array := numbers(9).astype(RECORDS[kind]))
    file = fb.open_npy(path)
    assert file.dtype == array.dtype
    assert np.array_equal(file[[4, 1]], array[[4, 1]])
    assert file[3] == array[3]
    assert np.array_equal(np.concatenate(list(load(file, 4))), array)


@pytest.mark.parametrize(
    "key",
    [
        2,
        -1,
        np.uint8(3),
        slice(None, None, -2),
        slice(9, 9),
        [],
        [4, 4, -6],
        np.array([[0, 1], [5, 2]], np.uint64),
        np.arange(6) % 2 == 0,
        (1, 2),
        (1, 2, 3),
        ([3, 1], slice(1, None)),
        ([3, 1], ..., 0),
    ],
    ids=repr,
)
def test_indexing_gives_copies_of_what_numpy_gives(path, key):
    np.save(path, array := numbers((6, 3, 4)))
    file = fb.open_npy(path)
    rows = file[key]
    assert (type(rows), rows.shape) == (type(array[key]), array[key].shape)
    assert np.array_equal(rows, array[key])
    rows += 1
    assert np.array_equal(file[key], array[key])


@pytest.mark.parametrize(
    "key", [6, -7, [0, 6], 2**70, np.uint64(2**64 - 1), 1.0, "a", None, [True], (0, [1]), (0, True)]
)
def test_a_bad_index_is_refused(path, key):
    np.save(path, numbers((6, 3)))
    with pytest.raises(IndexError, match="open_npy"):
        fb.open_npy(path)[key]


@either_cache
def test_it_serves_bare_and_inside_python_datasets(path, page_cache):
    np.save(path, array := numbers((10, 3)))
    file = fb.open_npy(path, page_cache)
    for loader in [
        load(file, 4),
        load(Made(10, file.__getitem__), 4),
        load(file, 4, "spawn", collate=np.stack),
    ]:
        assert np.array_equal(np.concatenate(list(loader)), array)


def test_it_pickles_as_its_path_from_any_directory(path, monkeypatch):
    np.save(path, array := numbers((1000, 30)))
    monkeypatch.chdir(path.parent)
    data = pickle.dumps(fb.open_npy(path.name))
    monkeypatch.chdir("/")
    assert len(data) < 1000
    assert np.array_equal(pickle.loads(data), array)
    np.save(path, array[1:])
    with pytest.raises(OSError, match="overwritten"):
        pickle.loads(data)


def cut(path, size):
    np.save(path, numbers((50, 4)))
    os.truncate(path, size)


def archive(path):
    with open(path, "wb") as file:
        np.savez(file, x=np.ones(3))


@pytest.mark.parametrize(
    ("write", "text"),
    [
        (lambda path: cut(path, 128 + 799), "truncated.* 800 bytes, and it has 799"),
        (lambda path: cut(path, 40), "cannot be read"),
        (lambda path: cut(path, 0), "cannot be read"),
        (lambda path: np.save(path, np.array([None, 1])), "Python objects"),
        (lambda path: np.save(path, np.zeros(2, "i4,O")), "Python objects"),
        (lambda path: np.save(path, np.array(1)), "no rows"),
        (archive, "npz must be unpacked"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_a_file_that_is_no_whole_array_of_plain_values_is_refused_by_name(path, write, text):
    write(path)
    with pytest.raises(ValueError, match=rf"^open_npy: '.*data\.npy' .*{text}"):
        fb.open_npy(path)


def test_bad_arguments_are_refused(path):
    with pytest.raises(FileNotFoundError, match=r"data\.npy"):
        fb.open_npy(path)
    with pytest.raises(TypeError, match="path is a int"):
        fb.open_npy(3)
    with pytest.raises(ValueError, match=r"^open_npy: .{,60} has 50,000 characters"):
        fb.open_npy("x" * 50_000)
    with pytest.raises(ValueError, match="page_cache is 'no'"):
        fb.open_npy(path, "no")


@either_cache
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("lost", [1, 5000, 150_000, 400_128])
def test_a_file_that_shrinks_raises_by_name_and_gives_no_wrong_row(path, page_cache, order, lost):
    np.save(path, array := np.asarray(numbers((100, 1000)) + 1, order=order))
    file = fb.open_npy(path, page_cache)
    with load(fb.Arrays(file, np.arange(100)), 5, depth=2) as loader:
        batches, errors = iter(loader), []
        next(batches)
        os.truncate(path, os.path.getsize(path) - lost)
        for _ in range(19):
            try:
                rows, ids = next(batches)
                assert np.array_equal(rows, array[ids])
            except OSError as error:
                errors.append(str(error))
        assert list(batches) == []
    assert errors
    assert all("data.npy" in text for text in errors)
    with pytest.raises(OSError, match=r"data\.npy"):
        file[99]


@either_cache
@pytest.mark.parametrize(
    "other",
    [numbers((20, 6), "f4"), numbers((40, 6)), numbers((20, 6)) + 1],
    ids=["dtype", "shape", "values"],
)
def test_a_file_that_is_overwritten_with_another_array_raises(path, page_cache, other):
    np.save(path, numbers((20, 6)))
    file = fb.open_npy(path, page_cache)
    np.save(path, other)
    with pytest.raises(OSError, match=r"data\.npy"):
        list(load(file, 4))
    with pytest.raises(OSError, match=r"data\.npy' was overwritten"):
        pickle.loads(pickle.dumps(file))


@pytest.mark.parametrize("taken", [1, 50], ids=["in an epoch", "between epochs"])
def test_a_loader_never_gives_a_row_of_the_array_that_overwrote_its_file(path, taken):
    np.save(path, np.zeros((200, 6)))
    with load(fb.open_npy(path), 4, depth=2) as loader:
        batches = iter(loader)
        seen = list(itertools.islice(batches, taken))
        np.save(path, np.ones((200, 6)))
        with pytest.raises(OSError, match=r"data\.npy"):
            seen.extend(itertools.chain(batches, itertools.chain.from_iterable([loader])))
    assert not np.any(seen)


def test_a_table_raises_once_its_file_is_overwritten(path):
    np.save(path, np.zeros((20, 6)))
    table = fb.FeatureTable(path, "cpu")
    np.save(path, np.ones((20, 6)))
    with pytest.raises(OSError, match=r"data\.npy' was overwritten"):
        table[np.arange(3)]


def test_a_table_that_is_unpickled_raises_if_its_file_was_overwritten(path):
    np.save(path, np.zeros((20, 6)))
    data = pickle.dumps(fb.FeatureTable(path, "cpu"))
    gc.collect()  # so that this process knows it no better than another would
    np.save(path, np.ones((20, 6)))
    with pytest.raises(OSError, match=r"data\.npy. was overwritten"):
        pickle.loads(data)


def test_opening_outlasts_the_tick_in_which_a_write_would_not_show(path):
    for is_whole_seconds in (False, True):
        np.save(path, numbers(3))
        if is_whole_seconds:
            os.utime(path, (int(time.time()),) * 2)
        fb.open_npy(path)
        assert time.time() - path.stat().st_mtime > (1 if is_whole_seconds else 0.01)


def test_a_chmod_a_link_or_a_move_is_no_change(path):
    np.save(path, array := numbers((20, 6)))
    file = fb.open_npy(path)
    for change in (
        lambda: path.chmod(0o400),
        lambda: os.link(path, path.with_name("link.npy")),
        lambda: path.rename(path.with_name("moved.npy")),
    ):
        change()
        assert_epoch(file, array)
        assert np.array_equal(pickle.loads(pickle.dumps(file)), array)


@either_cache
def test_a_file_that_is_replaced_by_renaming_goes_on_being_read(path, page_cache):
    np.save(path, array := numbers((20, 6)))
    file = fb.open_npy(path, page_cache)
    np.save(path.with_name("new.npy"), array + 1)
    path.with_name("new.npy").replace(path)
    assert_epoch(file, array)
    if page_cache:
        spawned = load(file, 4, "spawn", collate=np.stack)
        assert np.array_equal(np.concatenate(list(spawned)), array)


def test_auto_bypasses_the_cache_for_a_file_of_over_half_the_memory(path, monkeypatch):
    np.save(path, numbers(1000))
    size = os.path.getsize(path)
    for memory, page_cache in [(2 * size, True), (2 * size - 2, False)]:
        monkeypatch.setattr("forebay._native.resource_limits", lambda memory=memory: (2, memory))
        assert fb.open_npy(path).page_cache is page_cache


@pytest.fixture
def cold_file():
    """Beside the tests, since the temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(prefix=".cold-", dir=Path(__file__).parent) as folder:
        array = np.arange(3000 * 3001, dtype=np.int32).reshape(3000, -1)
        with open(path := Path(folder, "cold.npy"), "wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert cached_share(path) == 0
        yield path, array


def test_an_epoch_that_bypasses_the_cache_leaves_it_as_it_was(cold_file):
    path, array = cold_file
    assert_epoch(fb.open_npy(path, page_cache=False), array, 64, persistent=False)
    assert cached_share(path) < 0.02
    assert len(list(load(fb.open_npy(path, page_cache=False), 64, persistent=False))) == 47
    assert cached_share(path) < 0.02
    assert_epoch(fb.open_npy(path, page_cache=True), array, 64)
    assert cached_share(path) > 0.5
    assert_epoch(fb.open_npy(path, page_cache=False), array, 64)
    assert cached_share(path) > 0.5
