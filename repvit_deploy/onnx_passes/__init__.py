"""ONNX-to-ONNX passes, built on onnx_ir: FP16 conversion, quantization, NMS, letterbox and finalization."""
