"""DataLoaders with an exact position."""

from restpoint._data.position import Resumable
from restpoint._data.wrapping import adopt, resumable

__all__ = ["Resumable", "adopt", "resumable"]
