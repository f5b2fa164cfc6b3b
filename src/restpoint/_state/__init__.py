"""Live objects to and from trees of tensors and values."""
