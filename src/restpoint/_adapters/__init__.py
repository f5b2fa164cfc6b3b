"""What adapters, heads and `trainable` checkpoints are made of, and the base that they are bound to. No torch."""
