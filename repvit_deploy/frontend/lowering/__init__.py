"""Lower a graph to a `torch.export` program and to ONNX."""
