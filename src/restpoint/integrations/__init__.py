"""restpoint in other frameworks. Each module imports its framework."""
