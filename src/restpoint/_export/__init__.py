"""From any checkpoint to a folder that is ready to ship."""

from restpoint._export.job import Exported, FailedTrialError, export
from restpoint._export.options import ExportOptions

__all__ = ["ExportOptions", "Exported", "FailedTrialError", "export"]
