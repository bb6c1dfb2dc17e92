"""Exact graph rewrites, matched by data flow."""
