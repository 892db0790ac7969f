"""The engine: executors, their workers, and the iterator that reads their lane."""
