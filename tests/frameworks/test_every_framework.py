"""One contract, for NumPy, torch, JAX and TensorFlow, into and out of each pipeline."""

import collections
import dataclasses
import types

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from kinds import BIG_ROW, KINDS, PIPELINES, TYPES, assert_same, content, make, noise

import forebay as fb
import forebay.torch
from support import run_script

DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2"),
]
Pair = collections.namedtuple("Pair", "left right")

each_pipeline = pytest.mark.parametrize("run", PIPELINES.values(), ids=PIPELINES)
each_kind = pytest.mark.parametrize("kind", KINDS)


@dataclasses.dataclass
class Record:
    values: object


@pytest.fixture
def wide_jax():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@each_pipeline
@each_kind
@pytest.mark.usefixtures("wide_jax")
def test_every_dtype_keeps_its_bits_from_any_framework_to_any(run, kind):
    sent = {(name, row): noise(name, (2, row)) for name in DTYPES for row in (3, BIG_ROW)}
    batch = {str(key): make(kind, array) for key, array in sent.items()}
    for target in [None, *KINDS]:
        (got,) = run([batch], framework=target)
        for key, array in sent.items():
            assert_same(got[str(key)], target or kind, array)


@each_pipeline
@each_kind
def test_nests_come_back_as_they_were_and_numpy_follows_the_other_leaves(run, kind):
    x, y = noise("float32", (4, 3)), noise("int32", 4)
    (got,) = run([{"pair": Pair(make(kind, x), [y]), "record": Record(y), "of": (x[:, :0], x.T.T)}])
    assert (type(got["pair"]), type(got["pair"].right)) == (Pair, list)
    for leaf, array in zip(
        [got["pair"].left, *got["pair"].right, got["record"].values, *got["of"]],
        [x, y, y, x[:, :0], x],
        strict=True,
    ):
        assert_same(leaf, kind, array)


@each_pipeline
def test_each_leaf_of_a_mixed_batch_keeps_its_kind(run):
    x = noise("float32", (4, 3))
    (got,) = run([[make(kind, x) for kind in KINDS[1:]]])
    for leaf, kind in zip(got, KINDS[1:], strict=True):
        assert_same(leaf, kind, x)


@each_kind
@pytest.mark.parametrize("way", [w for w in PIPELINES if w != "queue"])
def test_numbers_and_odd_layouts_arrive_and_all_else_passes_through(way, kind):
    x = noise("float32", (4, 6))
    arrays = [x[1, 1, ...], x[::-1, ::2], x.T, x.astype(">f4"), x[:0]]
    ((*got, text, nothing),) = PIPELINES[way]([[*arrays, "text", None]], framework=kind)
    assert (text, nothing) == ("text", None)
    for leaf, array in zip(got, arrays, strict=True):
        if way == "prefetch borrowing" and kind == "numpy":
            leaf = leaf.astype("=f4")
        assert_same(leaf, kind, array.astype("=f4"))


@each_kind
@pytest.mark.parametrize("form", ["arrays", "bare array", "samples"])
def test_a_loader_stacks_a_frameworks_rows_into_its_arrays(kind, form):
    x = noise("float32", (6, 5))
    dataset = {
        "arrays": lambda: fb.Arrays(make(kind, x)),
        "bare array": lambda: make(kind, x),
        "samples": lambda: [(make(kind, row),) for row in x],
    }[form]()
    for target in [None, *KINDS]:
        with fb.Loader(dataset, 4, framework=target) as loader:
            for batch, rows in zip(loader, (x[:4], x[4:]), strict=True):
                assert_same(batch if form == "bare array" else batch[0], target or kind, rows)
            assert (loader.framework, loader.device) == (target or kind, "cpu")


@each_kind
@pytest.mark.parametrize("workers", [0, 1])
def test_the_drop_in_feeds_any_framework_through_prefetch(kind, workers):
    x = noise("float32", (6, 5))
    for dataset in (torch.utils.data.TensorDataset(make("torch", x)), [(row,) for row in x]):
        loader = forebay.torch.DataLoader(dataset, 4, num_workers=workers)
        for (got,), rows in zip(fb.prefetch(loader, framework=kind), (x[:4], x[4:]), strict=True):
            assert_same(got, kind, rows)


@each_kind
def test_single_samples_go_through_a_queue(kind):
    x = noise("float32", 3)
    with fb.Queue(4) as queue:
        for number in range(3):
            queue.put({"x": make(kind, x), "weight": np.float32(number), "name": "a"})
        one, two = queue.get(), queue.get_many(2)
    assert_same(one["x"], kind, x)
    assert_same(two["weight"], kind, np.float32([1, 2]))
    assert (one["name"], two["name"]) == ("a", ["a", "a"])


@each_kind
@pytest.mark.parametrize("pipeline", ["prefetch", "queue", "arrays", "processes"])
def test_kept_batches_never_change_while_their_blocks_neighbours_are_reused(kind, pipeline):
    rows = np.arange(60, dtype=np.float32)[:, None].repeat(BIG_ROW, 1)

    def refilled(buffer=rows[:1].copy()):  # noqa: B008
        for row in rows:
            buffer[:] = row
            yield (buffer,)

    def queued():
        with fb.Queue(2, framework=kind, batch_size=1) as queue:
            for batch in refilled():
                queue.put_many(batch)
                yield queue.get_many(1)

    batches = {
        "prefetch": lambda: fb.prefetch(refilled, framework=kind),
        "queue": queued,
        "arrays": lambda: fb.Loader(fb.Arrays(rows), 1, framework=kind),
        "processes": lambda: fb.Loader(list(zip(rows)), 1, workers=1, framework=kind),
    }[pipeline]()
    kept = {number: leaf for number, (leaf,) in enumerate(batches) if number % 3 == 0}
    assert len(kept) == 20
    for number, leaf in kept.items():
        assert_same(leaf, kind, rows[number : number + 1])


@pytest.mark.parametrize("kind", ["jax", "tensorflow"])
def test_a_frameworks_view_of_a_refilled_buffer_is_captured(kind):
    import tensorflow as tf

    memory = np.zeros(1024 + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:1024]  # so that both may alias it

    def views():
        for number in range(8):
            buffer[:] = number
            if kind == "jax":
                yield jax.device_put(buffer, jax.devices()[1])
            else:
                yield tf.experimental.dlpack.from_dlpack(buffer.__dlpack__())

    assert [float(batch[-1]) for batch in list(fb.prefetch(views, depth=8))] == list(range(8))


@each_pipeline
@pytest.mark.parametrize(
    ("kind", "dtype", "library"),
    [
        ("jax", np.longdouble, "JAX"),
        ("tensorflow", np.longdouble, "TensorFlow"),
        ("tensorflow", ml_dtypes.float8_e3m4, "TensorFlow"),
        ("torch", ml_dtypes.float8_e3m4, "torch"),
    ],
)
def test_a_dtype_that_a_framework_lacks_is_refused_by_the_leafs_name(run, kind, dtype, library):
    with pytest.raises(TypeError, match=rf'leaf "a.b" has dtype \w+, which {library} lacks'):
        run([{"fine": np.zeros(2, np.float32), "a": {"b": np.zeros(2, dtype)}}], framework=kind)


@each_pipeline
@each_kind
def test_a_list_of_devices_gets_one_batch_each(run, kind):
    x, y = noise("float32", (5, BIG_ROW)), noise("int32", 5)
    devices = jax.devices()[1:] if kind == "jax" else ["cpu"] * 3
    (parts,) = run([{"x": x, "y": y, "name": list("abcde")}], device=devices, framework=kind)
    for part, device, rows in zip(parts, devices, ([0, 1], [2, 3], [4]), strict=True):
        assert_same(part["x"], kind, x[rows])
        assert_same(part["y"], kind, y[rows])
        assert part["name"] == ["abcde"[row] for row in rows]
        assert kind != "jax" or part["x"].devices() == part["y"].devices() == {device}


@each_pipeline
@each_kind
def test_a_leaf_that_is_kept_on_the_host_stays_there(run, kind):
    wide = np.array([2**40, 1])
    (got,) = run([{"x": np.float32([1, 2]), "id": wide}], framework=kind, keep_on_host=["id"])
    assert isinstance(got["x"], TYPES[kind])
    assert_same(got["id"], "numpy" if kind == "jax" else kind, wide)


def test_any_array_with_dlpack_is_read():
    x = noise("float32", (2, 3))
    methods = {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__}
    stranger = types.new_class("Stranger", exec_body=lambda body: body.update(methods))()
    for kind in KINDS:
        (got,) = fb.prefetch([stranger], framework=kind)
        assert content(got) == content(x)


@pytest.mark.parametrize("kind", ["jax", "tensorflow"])
def test_a_gpu_that_the_framework_lacks_is_an_error(kind):
    with pytest.raises(RuntimeError, match=r'has no .*or pass device="cpu"'):
        fb.prefetch([], "cuda:63", framework=kind)


def test_importing_forebay_imports_no_framework_and_using_one_imports_no_other():
    script = """
        import sys, numpy, forebay
        loaded = lambda: [n for n in ("torch", "jax", "tensorflow", "keras", "cupy") if n in sys.modules]
        print(loaded())
        list(forebay.prefetch([numpy.ones(2)], "cpu", framework="jax"))
        print(loaded())
    """  # noqa: E501
    assert run_script(script, JAX_PLATFORMS="cpu") == "[]\n['jax']"


@each_kind
def test_a_table_takes_any_frameworks_array_and_ids_and_gives_any(kind):
    array, ids = noise("bfloat16", (100, 7)), noise("int32", (2, 3), seed=1)
    table, numpy_table = fb.FeatureTable(make(kind, array)), fb.FeatureTable(array)
    assert_same(table[ids], kind, array[ids])
    assert_same(numpy_table[make(kind, ids)], kind, array[ids])
    for target in KINDS:
        converting = fb.FeatureTable(make(kind, array), framework=target)
        assert_same(converting[make(kind, ids)], target, array[ids])
    for run in PIPELINES.values():
        (got,) = run([(table.rows(ids), numpy_table.rows(ids))])
        for leaf in got:
            assert_same(leaf, kind, array[ids])
