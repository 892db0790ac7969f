"""Ctrl-C at random moments: a kernel timer sends SIGINT, so it needs no thread and no GIL."""

import ctypes
import itertools
import os
import signal
import time

import forebay as fb

_libc = ctypes.CDLL(None)
_OURS = os.path.dirname(fb.__file__), os.path.dirname(__file__)
AGAIN_NS = 200_000


class Interrupter:
    """Each process needs its own."""

    def __init__(self):
        self.stored = 0  # by the put that was last interrupted
        self._armed = False
        self._timer = ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, signal.SIGINT)  # a sigevent, for SIGEV_SIGNAL
        assert _libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)) == 0
        signal.signal(signal.SIGINT, self._handle)

    def call(self, delay, function, *arguments):
        """A list of the result, which is empty if Ctrl-C came after `delay` and ended the call."""
        results = []
        try:
            try:
                self._armed = True
                self._set(max(1, int(delay * 1e9)))
                # As in a `for` loop, Python cannot act on a signal before the result is stored.
                results.extend(itertools.starmap(function, [arguments]))
            finally:
                self._armed = False
        except KeyboardInterrupt as error:
            self.stored = getattr(error, "stored", 0)
        finally:
            self._set(0)
        return results

    def _set(self, nanoseconds):
        times = (ctypes.c_long * 4)(0, 0, *divmod(nanoseconds, 10**9))
        assert _libc.timer_settime(self._timer, 0, times, None) == 0

    def _handle(self, _number, frame):
        if self._armed and _can_bear_it(frame):
            self._armed = False
            raise KeyboardInterrupt
        if self._armed:
            self._set(AGAIN_NS)


def _can_bear_it(frame):
    """Ctrl-C breaks the code of `threading`, TensorFlow or an import, and a finaliser drops it."""
    if not frame.f_code.co_filename.startswith(_OURS):
        return False
    while frame and frame.f_code.co_name not in ("__del__", "_handle", "<module>"):
        frame = frame.f_back
    return frame is None or frame.f_globals["__name__"] == "__main__"
