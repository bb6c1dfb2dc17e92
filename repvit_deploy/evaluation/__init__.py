"""Equivalence, accuracy and latency measurements."""
