"""A live DeepSpeed engine, saved by parameter name as a plain model, optimizer and scheduler are.

DeepSpeed is never imported here. Only `internals.py` knows its attributes.
"""
