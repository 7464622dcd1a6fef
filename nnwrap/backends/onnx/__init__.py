"""Lowered graphs as ONNX: what the ONNX Runtime backend and the exporter share."""
