"""NCNN, for Arm boards and phones. pnnx converts an ONNX file to its format."""
