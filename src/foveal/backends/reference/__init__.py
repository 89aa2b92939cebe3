"""The reference back end: each op in plain PyTorch, which is its specification."""
