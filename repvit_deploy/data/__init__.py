"""Datasets, labels, image decoding and preprocessing."""
