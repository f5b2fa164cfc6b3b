"""Turns any checkpoint into a folder that is ready to ship. `job.export` runs the four stages.

1. Select: `source` and `select` pick the set of weights, and `bases` finds the model that it was trained from.
2. Fit: `plan` hands over to `adapter`, `model` or `pipeline`. Each describes its models (`spec`, `merging`), checks
   their tensors (`fit`), and adds them to a `package` with their `processors` and `bundles`. Nothing is written yet.
   For an `average`, each checkpoint goes through these two stages, and the first one's package gets their mean.
3. Write: `write` streams the package's files, which appear at the destination all at once.
4. Verify: on request, `verification` has a child process run the folder and its source, before the folder appears.
"""

from restpoint._export.average.members import Selection
from restpoint._export.job import Exported, FailedSmokeTestError, export
from restpoint._export.options import ExportOptions

__all__ = ["ExportOptions", "Exported", "FailedSmokeTestError", "Selection", "export"]
