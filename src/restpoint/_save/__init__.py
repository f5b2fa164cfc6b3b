"""Saves a state: plans the files, stages the tensors in host memory, and writes them."""
