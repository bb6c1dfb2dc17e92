"""One module for each command: the Python API."""
