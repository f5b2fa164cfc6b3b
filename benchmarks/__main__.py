"""`python -m benchmarks [NAME ...]` runs these, each in a process of its own, and prints Markdown."""

import subprocess
import sys

NAMES = ("saving", "scale", "ranks", "loader", "adapters", "frameworks", "inspection", "export", "cloud", "report")

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
codes = [subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode for name in sys.argv[1:] or NAMES]
sys.exit(any(codes))
