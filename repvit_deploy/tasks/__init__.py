"""The meaning of a model's outputs: decoders turn tensors into predictions, and tasks match, score and draw them."""
