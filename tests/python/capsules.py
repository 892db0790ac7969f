"""Reads a DLPack capsule as a consumer written in C would."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

_python = ctypes.PyDLL(None)
_python.PyCapsule_GetName.restype = ctypes.c_char_p
_python.PyCapsule_GetPointer.restype = c_void_p
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}
_Deleter = ctypes.CFUNCTYPE(None, c_void_p)  # called without the GIL


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", c_void_p), ("deleter", _Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def consume(capsule):
    """The managed tensor, which the caller must `release`."""
    held = ctypes.py_object(capsule)
    name = _python.PyCapsule_GetName(held)
    address = _python.PyCapsule_GetPointer(held, name)
    _python.PyCapsule_SetName(held, _USED[name])
    return (Legacy if name == b"dltensor" else Versioned).from_address(address)


def release(managed):
    managed.deleter(ctypes.addressof(managed))
