"""`optimize`: one search over input size, pruning, precision and backend, built from the stages of `export`."""
