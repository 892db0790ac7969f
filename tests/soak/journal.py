"""How a runner tells the supervisor what it does: a file of JSON lines, which outlives a crash."""

import json
from collections import Counter


def write(path, **entry):
    with open(path, "a") as file:
        file.write(json.dumps(entry) + "\n")


class Reader:
    def __init__(self, path):
        self.counts = Counter()
        self.gauges = []
        self.round = None  # the pipeline and seed of the one that is running
        self._path, self._offset = path, 0
        path.touch()

    def catch_up(self):
        """Whether there was anything new."""
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        for entry in map(json.loads, lines):
            self.counts.update(entry.get("counts", {}))
            self.round = entry.get("round", self.round)
            if "gauges" in entry:
                self.gauges.append(entry["gauges"])
        return bool(lines)
