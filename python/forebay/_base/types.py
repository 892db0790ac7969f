"""Types that several parts share."""

import os
from typing import Any, TypeAlias

FilePath: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"
Stats = dict[str, Any]  # figures, names and nested figures, which users read by name
StateDict = dict[str, Any]  # JSON's values, whose kinds the format fixes
