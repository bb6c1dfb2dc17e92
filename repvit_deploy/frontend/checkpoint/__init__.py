"""Load checkpoint files as torch modules, and infer their model specs."""
