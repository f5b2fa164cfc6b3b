"""FSDP1 (`FullyShardedDataParallel`), whose ranks each hold a range of several flattened parameters."""
