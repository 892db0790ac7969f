"""`Queue`: its rows are filled by any threads, and leave as batches."""
