"""Batches as trees of containers: taking them apart, and putting them together again."""
