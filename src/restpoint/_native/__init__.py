"""A run's folder as restpoint writes it: reading, scanning, committing and retention. It needs no torch."""
