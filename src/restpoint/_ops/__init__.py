"""The commands as functions: each takes plain arguments and returns a typed result."""
