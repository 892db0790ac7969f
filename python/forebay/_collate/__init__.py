"""Default collation: samples in, one at a time; a batch out, in the blocks that it travels in."""
