"""Sources, which have the samples."""
