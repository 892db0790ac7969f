"""Where each leaf of a batch goes, as what, and how it gets there."""
