"""Reads torch.save files without torch, and without running the code that they name."""
