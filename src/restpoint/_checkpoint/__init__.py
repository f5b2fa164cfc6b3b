"""Our checkpoints: commit, list, read, restore and prune."""
