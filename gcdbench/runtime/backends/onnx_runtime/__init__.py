"""The CPU backend: ONNX Runtime's blocked layouts and fused kernels are faster than eager mode."""
