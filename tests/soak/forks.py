"""A forked child that reads the kept batches, and again after its parent has dropped some."""

import gc
import os
import traceback

import numpy as np

import forebay as fb


class Fork:
    def __init__(self, leaves):
        told, self._tell = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._tell)
                _live(leaves, told)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(told)

    def finish(self):
        os.write(self._tell, b".")
        os.close(self._tell)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        assert status == 0, f"a forked child ended with status {status}"


def _live(leaves, told):
    gc.freeze()  # torch cannot free its own GPU objects here
    on_host = [leaf for leaf in leaves if leaf.stream is None]
    for leaf in on_host:
        leaf.check_on_host()
    source = [np.full(200_000, value, np.uint8) for value in range(4)]
    with fb.prefetch(source, "cpu") as batches:
        assert np.array_equal(list(batches), source), "wrong bytes in a child's own pipeline"
    os.read(told, 1)
    for leaf in on_host:
        leaf.check_on_host()
