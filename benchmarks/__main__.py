"""`python -m benchmarks [NAME ...]` runs these, each in a process of its own, and prints Markdown."""

import compileall
import subprocess
import sys
from pathlib import Path

import restpoint

NAMES = (
    "saving",
    "streams",
    "training",
    "restoring",
    "reading",
    "small",
    "scale",
    "long_runs",
    "ranks",
    "zero",
    "loader",
    "adapters",
    "frameworks",
    "inspection",
    "export",
    "zero_export",
    "averaging",
    "following",
    "cloud",
    "mirror",
    "report",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
compileall.compile_dir(Path(restpoint.__file__).parent, quiet=1)  # As pip does, but not for an editable install.
codes = [subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode for name in sys.argv[1:] or NAMES]
sys.exit(any(codes))
