"""Settings for the architectures that `shrink` cannot make small and runnable from their settings' names alone."""

OVERRIDES = {}
