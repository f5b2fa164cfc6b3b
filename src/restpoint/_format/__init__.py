"""What lies in a checkpoint, and the one interface for reading any. No torch, and no storage."""
