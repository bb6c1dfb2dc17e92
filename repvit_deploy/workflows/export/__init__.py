"""The `export` command and its stages."""
