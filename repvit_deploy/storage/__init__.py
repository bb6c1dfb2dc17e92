"""The run directory, its manifest, reports and the build cache."""
