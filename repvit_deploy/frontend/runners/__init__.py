"""Runners of torch modules."""
