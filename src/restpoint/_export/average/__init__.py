"""Exports the mean of several checkpoints.

`members` chooses them. `planning` plans each as an export of its own, which brings every format, and every merged
adapter, to the names that ship. `combining` then puts the mean of those plans' tensors into the first plan.
"""
