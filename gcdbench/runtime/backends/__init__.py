"""Implementations of a model's passes: eager PyTorch, ONNX Runtime and CUDA graphs."""
