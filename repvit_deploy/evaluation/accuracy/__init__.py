"""Accuracy of a candidate model against a reference."""
