"""Coordinates the ranks of a torch.distributed job."""
