"""Random operations give what a list would."""

import contextlib
import itertools

import numpy as np
import pytest
from calls import on_host
from hypothesis import given, settings
from hypothesis import strategies as st

import forebay as fb

SIZES = st.integers(0, 9)
OPERATIONS = st.one_of(
    st.tuples(st.just("put"), st.just(1)),
    st.tuples(st.sampled_from(["put_many", "put_many", "reserve", "get_many"]), SIZES),
    st.tuples(st.sampled_from(["commit", "abandon", "get_some"]), SIZES),
    st.tuples(st.just("get"), st.just(1)),
)


class Model:
    """Entries are [ids, reservation or None], in order. No call waits, since timeouts are zero."""

    def __init__(self, queue, capacity, width):
        self.queue, self.capacity, self.width = queue, capacity, width
        self.entries, self.ids = [], itertools.count()

    def rows(self, ids):
        ids = np.array(ids, np.int32)
        return ids[:, None] + np.arange(self.width, dtype=np.int32), ids, [f"n{i}" for i in ids]

    def held(self):
        return sum(len(ids) for ids, _ in self.entries)

    def ready(self):
        done = itertools.takewhile(lambda entry: entry[1] is None, self.entries)
        return [i for ids, _ in done for i in ids]

    def could_only_wait_for_itself(self, count):
        reserved = any(reservation for _, reservation in self.entries)
        return reserved and count and self.held() - len(self.ready()) + count > self.capacity

    def put_many(self, count, single=False):
        ids = list(itertools.islice(self.ids, count))
        stuck = self.could_only_wait_for_itself(count)
        fit = 0 if stuck else max(0, min(count, self.capacity - self.held()))
        failure = RuntimeError if stuck else TimeoutError
        with pytest.raises(failure) if fit < count else contextlib.nullcontext() as caught:
            if single:
                self.queue.put([leaf[0] for leaf in self.rows(ids)], timeout=0)
            else:
                self.queue.put_many(self.rows(ids), timeout=0)
        assert caught is None or single or caught.value.stored == fit
        self.entries += [[ids[:fit], None]] * (fit > 0)

    def put(self, count):
        self.put_many(count, single=True)

    def reserve(self, count):
        stuck = self.could_only_wait_for_itself(count)
        if stuck or (count and self.capacity - self.held() < min(count, self.capacity)):
            with pytest.raises(RuntimeError if stuck else TimeoutError):
                self.queue.reserve(count, timeout=0)
        elif count:
            ids = list(itertools.islice(self.ids, count))
            self.entries.append([ids, self.queue.reserve(count, timeout=0)])

    def commit(self, which, keep=True):
        if not (reserved := [entry for entry in self.entries if entry[1]]):
            return
        entry = reserved[which % len(reserved)]
        with contextlib.suppress(KeyError), entry[1] as lent:
            for place, rows in zip(lent, self.rows(entry[0]), strict=True):
                place[:] = rows
            if not keep:
                self.entries.remove(entry)
                raise KeyError
        entry[1] = None

    def abandon(self, which):
        self.commit(which, keep=False)

    def get_many(self, count, at_least=None):
        ready = self.ready()
        if len(ready) < (count if at_least is None else at_least):
            stuck = any(reservation for _, reservation in self.entries)
            with pytest.raises(RuntimeError if stuck else TimeoutError):
                self.queue.get_many(count, timeout=0, at_least=at_least)
        else:
            self.check(self.queue.get_many(count, timeout=0, at_least=at_least), ready[:count])

    def get_some(self, count):
        self.get_many(count, at_least=count // 2)

    def get(self, _):
        if ready := self.ready():
            wide, number, name = self.queue.get(timeout=0)
            self.check((on_host(wide)[None], on_host(number)[None], [name]), ready[:1])

    def check(self, batch, ids):
        wide, numbers, names = self.rows(ids)
        assert np.array_equal(on_host(batch[0]), wide)
        assert np.array_equal(on_host(batch[1]), numbers)
        assert batch[2] == names
        for entry in self.entries:
            entry[0] = [i for i in entry[0] if i not in ids]
        self.entries = [entry for entry in self.entries if entry[0]]


@given(
    operations=st.lists(OPERATIONS, min_size=10, max_size=50),
    capacity=st.integers(1, 20),
    batch_size=st.sampled_from([None, 1, 4]),
    width=st.sampled_from([3, 9_000, 40_000]),
    cancel=st.booleans(),
)
@settings(max_examples=150)
def test_the_queue_behaves_as_a_list(new_queue, operations, capacity, batch_size, width, cancel):
    example = (np.zeros(width, np.int32), np.int32(0), "")
    queue = new_queue(capacity, batch_size=batch_size, example=example)
    model = Model(queue, capacity, width)
    for name, count in operations:
        getattr(model, name)(count)
        assert len(queue) == sum(len(ids) for ids, reservation in model.entries if not reservation)

    queue.close(cancel=cancel)
    if cancel:
        model.entries = [entry for entry in model.entries if entry[1] is None]
    for _ in list(model.entries):
        model.commit(0)
    for batch in queue.batches(5):
        model.check(batch, model.ready()[:5])
    assert model.entries == []
    with pytest.raises(fb.Closed):
        queue.get()
