"""Reservations: filled in place, in order, and safe to abandon or to keep."""

import numpy as np
import pytest
from calls import blocked, on_host, start, values

import forebay as fb
from support import BIG, eventually

WAIT = 30


def test_a_reservation_keeps_the_place_of_its_call(new_queue):
    queue = new_queue(9, example={"x": 0, "name": ""})
    with queue.reserve(2) as rows:
        queue.put({"x": 3, "name": "c"})
        getter = blocked(queue.get_many, 3)
        rows["x"][:], rows["name"][:] = [1, 2], "ab"
    batch = getter.result(WAIT)
    assert (values(batch["x"]), batch["name"]) == ([1, 2, 3], ["a", "b", "c"])


def test_an_exception_or_a_drop_abandons_the_rows_and_frees_their_room(new_queue):
    queue = new_queue(3, example=0)
    queue.put(1)
    with pytest.raises(KeyError), queue.reserve(2) as rows:  # noqa: PT012
        rows[:] = -1
        raise KeyError
    queue.reserve(2)
    queue.put_many([2, 3], timeout=0)
    assert values(queue.get_many(3)) == [1, 2, 3]


def test_views_kept_past_the_block_turn_read_only_and_stay_mapped(new_queue):
    queue = new_queue(2, example=np.zeros(BIG, np.float32))
    with queue.reserve(2) as kept:
        kept[:] = 7
    for change in (lambda: kept.fill(0), lambda: kept.setflags(write=True)):
        with pytest.raises(ValueError, match=r"read-only|WRITEABLE"):
            change()
    for _ in range(8):
        queue.get_many(2)
        queue.put_many(np.zeros((2, BIG), np.float32))
    del queue
    assert (kept == 7).all()


def test_a_reservation_larger_than_the_capacity_waits_for_all_of_it(new_queue):
    queue = new_queue(2, example=0)
    queue.put(0)
    reserver = blocked(queue.reserve, 5)
    getter = start(queue.get_many, 6)
    with reserver.result(WAIT) as rows:
        rows[:] = range(1, 6)
    assert values(getter.result(WAIT)) == list(range(6))


def test_a_call_that_could_only_wait_for_its_own_reservation_raises(new_queue):
    queue = new_queue(4, example=0)
    queue.put(0)
    with queue.reserve(2) as rows:
        rows[:] = [1, 2]
        for call in (lambda: queue.get_many(2), lambda: queue.put_many([0] * 3)):
            with pytest.raises(RuntimeError, match="own reservation"):
                call()
        with pytest.raises(RuntimeError, match="own reservation"):
            queue.reserve(3)
        assert values(queue.get()) == 0
        queue.put_many([3, 4])
    assert values(queue.get_many(4)) == [1, 2, 3, 4]


def test_a_get_raises_when_the_rows_before_its_own_reservation_are_abandoned(new_queue):
    queue = new_queue(4, example=0)
    others = []
    start(lambda: others.append(queue.reserve(1))).result(WAIT)

    def abandon():
        eventually(lambda: queue.stats()["consumer_wait_s"] > 0)
        others.clear()

    mine = queue.reserve(1)
    start(abandon)
    with pytest.raises(RuntimeError, match="own reservation"):
        queue.get(timeout=WAIT)
    del mine


def test_a_plain_close_waits_for_a_reservation_and_a_cancel_does_not(new_queue):
    plain, cancelled = new_queue(9, example=0), new_queue(9, example=0)
    with plain.reserve(1) as rows:
        plain.close()
        getter = blocked(plain.get)
        rows[:] = 5
    assert values(getter.result(WAIT)) == 5

    reservation = cancelled.reserve(1)
    cancelled.put(6)
    cancelled.close(cancel=True)
    assert [values(batch) for batch in cancelled.batches(2)] == [[6]]
    with pytest.raises(fb.Closed, match="cancelled meanwhile"), reservation as rows:
        rows[:] = 5


def test_reserving_nothing_lends_empty_arrays(new_queue):
    with new_queue(1, example=(np.ones(3), "")).reserve(0) as (rows, names):
        assert (rows.shape, names) == ((0, 3), [])


def test_on_the_host_reserved_rows_are_the_batch():
    queue = fb.Queue(8, "cpu", batch_size=4, example=np.zeros(BIG, np.float32))
    addresses = []
    for i in range(4):
        with queue.reserve(2) as rows:
            rows[:] = i
            addresses.append(rows.ctypes.data)
    batches = [queue.get_many(4) for _ in range(2)]
    assert [batch.ctypes.data for batch in batches] == addresses[::2]
    assert [on_host(batch)[:, -1].tolist() for batch in batches] == [[0, 0, 1, 1], [2, 2, 3, 3]]


@pytest.mark.parametrize("batch_size", [4, None])
def test_after_an_odd_get_or_an_abandon_gets_match_blocks_again(batch_size):
    queue = fb.Queue(8, "cpu", batch_size=batch_size, example=np.zeros(BIG, np.float32))
    queue.put_many(np.zeros((3, BIG), np.float32))
    queue.reserve(2)
    queue.get()
    in_place = []
    for _ in range(6):
        addresses = []
        while len(queue) < 4:
            with queue.reserve(1) as row:
                addresses.append(row.ctypes.data)
        in_place.append(queue.get_many(4).ctypes.data == addresses[0])
    assert in_place[-3:] == [True] * 3


def test_replacing_a_lent_array_is_refused_but_a_list_may_be_replaced(new_queue):
    queue = new_queue(2, example={"x": 0, "name": ""})
    with pytest.raises(ValueError, match='"x" was replaced, not filled'), queue.reserve(2) as rows:
        rows["x"] = np.arange(2)
    with queue.reserve(2, timeout=0) as rows:
        rows["x"][:], rows["name"] = 1, ["a", "b"]
    assert queue.get_many(2)["name"] == ["a", "b"]


@pytest.mark.parametrize("moment", ["lend", "finish"])
def test_ctrl_c_frees_a_reservation_even_while_its_traceback_lives(new_queue, monkeypatch, moment):
    def interrupt(*_):
        raise KeyboardInterrupt

    queue = new_queue(1, example=0)
    monkeypatch.setattr(f"forebay._queue.reservation.Lender.{moment}", interrupt)
    with pytest.raises(KeyboardInterrupt) as _kept, queue.reserve(1):
        pass
    queue.put(1, timeout=0)
    assert values(queue.get(timeout=0)) == 1
