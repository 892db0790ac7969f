"""NumPy's records, strings and dates collate into host arrays of their own dtype."""

import numpy as np
import pytest

from loading import MAIN_WAYS, Made, load

RECORD = np.dtype([("x", ">f4", (2,)), ("y", "i8"), ("name", "U3")], align=True)
TABLES = {
    "records": np.array([((i, i), i, str(i)) for i in range(4)], RECORD),
    "arrays of records": np.array([[((i, i), i, str(i))] * 3 for i in range(4)], RECORD),
    "arrays of strings": np.array([[str(i), "b"] for i in range(4)]),
    "arrays of bytes": np.array([[bytes([65 + i])] for i in range(4)]),
    "dates": np.arange(4).astype("M8[D]"),
    "durations": np.arange(8).reshape(4, 2).astype("m8[s]"),
}


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_they_keep_their_dtype_even_from_one_refilled_buffer(way):
    buffers = {name: table[:1].copy() for name, table in TABLES.items()}

    def refill(index):
        for name, buffer in buffers.items():
            buffer[0] = TABLES[name][index]
        return {name: buffer[0] for name, buffer in buffers.items()}

    (batch,) = load(Made(4, refill), 4, way, workers=int(way != "inline"))
    for name, table in TABLES.items():
        assert batch[name].dtype == table.dtype
        assert np.array_equal(batch[name], table)


def test_strings_and_dates_take_the_widest_dtype_of_the_batch():
    samples = [
        (np.array(["a"]), np.datetime64("2020-01-02")),
        (np.array(["long"]), np.datetime64("2020-01-02T03")),
    ]
    ((texts, dates),) = load(samples, 2, "inline")
    assert texts.tolist() == [["a"], ["long"]]
    assert dates[1] - dates[0] == np.timedelta64(3, "h")


def test_records_with_other_fields_are_refused():
    samples = [np.zeros(1, [(name, "i4")])[0] for name in "ab"]
    with pytest.raises(TypeError, match="no dtype holds both"):
        list(load(samples, 2, "inline"))


def test_numbers_among_strings_are_not_turned_into_strings():
    with pytest.raises(TypeError, match="cannot be stacked"):
        list(load([np.array(["a"]), np.array([1])], 2, "inline"))
