"""Gives a DataLoader an exact position, which can be saved and restored."""

from restpoint._data.position import Resumable, stop_reading
from restpoint._data.wrapping import adopt, resumable

__all__ = ["Resumable", "adopt", "resumable", "stop_reading"]
