"""What child processes run: their targets must be importable, so they cannot live in a test module."""
