"""Helpers for live torch objects: tensors and their shards, trees of them, wrappers and generators."""
