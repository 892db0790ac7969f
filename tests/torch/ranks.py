"""Runs a function on two CPU ranks, forked from one process so that imports are paid for once."""

import contextlib
import datetime
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import torch


def on_two_ranks(function, folder):
    """What `function(folder)` returns on each."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",  # the ranks meet through a file
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    command = [sys.executable, __file__, function.__module__, function.__name__, str(folder)]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            assert process.wait(170) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


def _run(function, folder, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank
    )
    (folder / f"rank{rank}").write_bytes(pickle.dumps(function(folder)))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    target = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=_run, args=(target, Path(sys.argv[3]), rank)
        )
        for rank in range(2)
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
