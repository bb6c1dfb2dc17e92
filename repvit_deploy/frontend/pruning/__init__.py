"""Structured pruning of the fused graph, with distillation from the unpruned model."""
