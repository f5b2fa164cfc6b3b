"""Working as one of many ranks, over torch.distributed."""
