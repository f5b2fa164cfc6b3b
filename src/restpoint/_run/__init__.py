"""Checkpointing for a training job: the Checkpointer, and `Run`, which adds the loop."""
