"""The profiler: `profile`, `watch` and `forebay profile`."""
