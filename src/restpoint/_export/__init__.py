"""From any checkpoint to a folder that is ready to ship."""

from restpoint._export.job import Exported, FailedSmokeTestError, export
from restpoint._export.options import ExportOptions

__all__ = ["ExportOptions", "Exported", "FailedSmokeTestError", "export"]
