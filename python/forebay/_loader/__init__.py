"""`Loader` and its native sources."""
