"""Buffers that a source may refill: for each, how to make it, to write a number, and to read it."""

import array
import collections
import ctypes
import io
import mmap

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from PIL import Image

from loading import Opaque


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int),)


def indexed(make, key=0, reach=lambda buffer: buffer):
    return make, lambda b, number: reach(b).__setitem__(key, number), lambda b: reach(b)[key]


def in_object_array():
    values = np.empty(1, object)
    values[0] = np.zeros(2)
    return values


def in_record_field():
    records = np.empty(1, [("items", object)])
    records["items"][0] = bytearray(1)
    return records


def cyclic():
    outer = Opaque(np.zeros(2))
    outer.itself = outer
    return outer


def replace_only(items, number):
    items.clear()
    items.add(number)


BUFFERS = {
    "bytearray": indexed(lambda: bytearray(4)),
    "memoryview": indexed(lambda: memoryview(bytearray(4))),
    "typed memoryview": indexed(lambda: np.zeros((2, 2), "f4").data, (1, 0)),
    "array": indexed(lambda: array.array("i", [0])),
    "mmap": indexed(lambda: mmap.mmap(-1, 8)),
    "ctypes array": indexed(lambda: (ctypes.c_int * 2)()),
    "ctypes structure": (Point, lambda b, number: setattr(b, "x", number), lambda b: b.x),
    "BytesIO": indexed(lambda: io.BytesIO(b"a"), reach=io.BytesIO.getbuffer),
    "image": indexed(lambda: Image.new("L", (2, 2)), (0, 0), lambda image: image.load()),
    "frame": indexed(lambda: pd.DataFrame({"a": [0]}), (0, 0), lambda frame: frame.iloc),
    "series": indexed(lambda: pd.Series([0])),
    "cell": indexed(lambda: pd.DataFrame({"a": in_object_array()}), reach=lambda b: b.iat[0, 0]),
    "series cell": indexed(lambda: pd.Series(in_object_array()), reach=lambda b: b.iat[0]),
    "sparse": indexed(lambda: scipy.sparse.csr_array(np.eye(2)), reach=lambda b: b.data),
    "object array": indexed(in_object_array, reach=lambda values: values[0]),
    "record field": indexed(in_record_field, reach=lambda records: records["items"][0]),
    "set": (set, replace_only, min),
    "deque": indexed(lambda: collections.deque([0], 3)),
    "deque of arrays": indexed(lambda: collections.deque([np.zeros(1)]), reach=lambda b: b[0]),
    "UserList": indexed(lambda: collections.UserList([0])),
    "object": indexed(lambda: Opaque({"x": np.zeros(2)}), reach=lambda b: b.held["x"]),
    "objects": indexed(lambda: Opaque(Slotted(torch.zeros(2))), reach=lambda b: b.held.held),
    "cyclic object": indexed(cyclic, reach=lambda b: b.itself.held),
}


class Refilling:
    """Each sample is the same buffers, holding its index."""

    def __init__(self, length):
        self.length = length
        self.buffers = {name: make() for name, (make, _, _) in BUFFERS.items()}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.length:
            raise IndexError(index)
        for name, (_, write, _) in BUFFERS.items():
            write(self.buffers[name], index)
        return {"index": np.array(index), **self.buffers}


def numbers_in(samples):
    return {name: [int(read(s[name])) for s in samples] for name, (_, _, read) in BUFFERS.items()}


def counting(length):
    return {name: list(range(length)) for name in BUFFERS}
