"""Numerical equivalence of a candidate model to a reference."""
