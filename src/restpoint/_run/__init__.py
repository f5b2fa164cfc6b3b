"""The life of a training loop."""
