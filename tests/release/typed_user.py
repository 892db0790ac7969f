"""A user's script, which `make test-release` gives to `mypy --strict` with the wheel installed."""

import numpy as np
from typing_extensions import assert_type

import forebay as fb

rows = np.zeros((8, 2))
loader = fb.Loader(fb.Arrays(rows), 4)
assert_type(fb.prefetch(loader), fb.Prefetcher)
assert_type(fb.readback(rows), fb.Readback)
assert_type(fb.open_npy("rows.npy"), fb.NpyFile)
with fb.Queue(4) as queue:
    assert_type(queue, fb.Queue)
with fb.profile() as profile:
    assert_type(profile.report().wait_fraction, float)
closed: RuntimeError = fb.Closed()

# Strict mode refuses an ignore that is not needed, so each of these must be seen as a mistake.
fb.Queue("four")  # type: ignore[arg-type]
fb.prefetch(loader, dept=2)  # type: ignore[call-arg]
text: str = fb.Closed()  # type: ignore[assignment]
fb.prefech(loader)  # type: ignore[attr-defined]
