"""The entries that save only what training changes: PEFT, LyCORIS and `trainable`."""
