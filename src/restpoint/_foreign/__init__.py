"""Other tools' checkpoints: one module a format, behind the one reader interface. Nothing here imports torch."""
