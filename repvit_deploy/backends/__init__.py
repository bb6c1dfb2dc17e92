"""The runtimes that execute exported models."""
