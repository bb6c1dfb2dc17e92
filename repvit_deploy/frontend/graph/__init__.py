"""Capture a module as a functional ATen graph, and query and edit that graph."""
