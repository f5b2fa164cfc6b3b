"""Judging checkpoints of any format: verify and diff."""
