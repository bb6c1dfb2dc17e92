"""Latency measurement and its statistics."""
