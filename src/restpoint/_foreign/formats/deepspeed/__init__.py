"""DeepSpeed's own checkpoints, in ZeRO stages 0 to 3, read without DeepSpeed or torch."""
