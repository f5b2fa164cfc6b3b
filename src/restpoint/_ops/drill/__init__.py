"""Proves that a training script resumes exactly, by killing it."""
