"""The Python API. `gcdbench` itself offers its names."""
