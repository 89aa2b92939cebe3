"""The ops in PyTorch and float64: the specification. They read index tensors on the host."""
