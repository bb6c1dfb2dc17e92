"""Options, the model spec, errors and file utilities."""
