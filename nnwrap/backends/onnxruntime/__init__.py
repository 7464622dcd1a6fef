"""The ONNX Runtime backend. It predicts and evaluates, and does not train."""
