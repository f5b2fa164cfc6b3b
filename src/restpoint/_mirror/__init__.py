"""Keeps a second copy of a run up to date in the background, and resumes from it. A mirror is itself a run's folder."""
