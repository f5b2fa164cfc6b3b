"""Gives a DataLoader an exact position, which can be saved and restored."""

from restpoint._data.position import Resumable, set_terms, stop_reading
from restpoint._data.source import DataTerms
from restpoint._data.wrapping import adopt, resumable

__all__ = ["DataTerms", "Resumable", "adopt", "resumable", "set_terms", "stop_reading"]
