"""INT8 quantization as Q/DQ pairs, with one placement strategy for each kind of runtime."""
