"""General tools for PyTorch's tensors, models, flags and devices, which every layer above may use."""
