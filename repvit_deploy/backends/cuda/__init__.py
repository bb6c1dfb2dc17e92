"""CUDA driver access that all GPU runners share."""
