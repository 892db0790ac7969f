"""What a contender's process and its workers use, as /proc tells it."""

import multiprocessing
import os
import resource
from contextlib import suppress
from pathlib import Path


def read_size(file: str, key: str) -> int:
    """Zero for a process that has ended."""
    with suppress(OSError):
        for line in Path("/proc", file).read_text().splitlines():
            if line.startswith(f"{key}:"):
                return int(line.split()[1]) * 1024
    return 0


def workers() -> list[int]:
    return [child.pid for child in multiprocessing.active_children() if child.pid]


def family_bytes() -> int:
    """Each page once, with shared memory that is on its way and mapped by nobody."""
    shared: dict[int, int] = {}  # by inode
    private = 0
    for pid in (os.getpid(), *workers()):
        private += read_size(f"{pid}/smaps_rollup", "Pss_Anon")
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                if _is_shared(line):
                    span, _, _, _, inode = line.split()[:5]
                    start, end = (int(address, 16) for address in span.split("-"))
                    shared[int(inode)] = end - start
            for file in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if _is_shared(os.readlink(file)):
                        status = file.stat()
                        shared[status.st_ino] = status.st_blocks * 512
    return private + sum(shared.values())


def _is_shared(text: str) -> bool:
    return "/dev/shm/" in text or "/memfd:" in text


def workers_cpu_s() -> float:
    ticks = 0
    for pid in workers():
        with suppress(OSError):
            after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += int(after_name[11]) + int(after_name[12])  # user and system time
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ticks / os.sysconf("SC_CLK_TCK") + ended.ru_utime + ended.ru_stime
