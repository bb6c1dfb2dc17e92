"""One module for each command. Each imports its dependencies when it runs, so that `--help` is fast."""
