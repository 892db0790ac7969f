"""`forebay profile script.py`: runs a script as Python would, inside a profile."""

import atexit
import builtins
import contextlib
import importlib.machinery
import os
import signal
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .profiling import Profile, check_format, check_writable, unwritable

OPERATION = "--output"
DEFAULT_OUTPUT = "forebay-profile.html"


class _ScriptProfile(Profile):
    _times_stock_torch = True


def run(command: Sequence[str], outputs: Sequence[str]) -> NoReturn:
    """Raises ValueError or OSError before the script starts, and SystemExit after it."""
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("there is no script to run. Use: forebay profile script.py [arguments]")
    targets = [check_format(OPERATION, each).absolute() for each in outputs or [DEFAULT_OUTPUT]]
    for target in targets:  # now, and not after hours of training
        try:
            check_writable(target)
        except OSError as error:
            raise unwritable(OPERATION, target, error) from None
    path = os.path.abspath(command[0])
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise OSError(f"cannot read the script {command[0]!r}: {error.strerror}.") from None

    profile = _ScriptProfile()
    # At exit, the script's threads have ended and its own handlers have run.
    atexit.register(_finish, profile, targets, os.getpid())
    profile.__enter__()
    sys.exit(_execute(source, path, command))


def _execute(source: bytes, path: str, command: Sequence[str]) -> int:
    """Not by runpy, which takes `__main__` back while the script's threads may still need it."""
    main = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __builtins__=builtins, __cached__=None, __loader__=loader)
    sys.modules["__main__"], sys.argv[:] = main, command
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None  # without this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _finish(profile: Profile, targets: Sequence[Path], pid: int) -> None:
    if pid != os.getpid():
        return
    with contextlib.suppress(KeyboardInterrupt):  # which only ends the wait for a GPU
        profile.__exit__()
    lines = ["", str(profile.report()), ""]
    for target in targets:
        try:
            lines.append(f"Saved {profile.save(target)}")
        except OSError as error:
            lines.append(str(error))
    with contextlib.suppress(OSError, ValueError):  # the script may have closed either
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        print("\n".join(lines), file=sys.__stderr__, flush=True)
