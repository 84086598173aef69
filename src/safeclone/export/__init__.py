"""ONNX and C, both generated from a graph."""
