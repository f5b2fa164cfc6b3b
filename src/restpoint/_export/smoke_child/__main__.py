"""Runs the smoke test that the JSON argument asks for, and writes the findings to its `answer` file."""

import json
import sys
from pathlib import Path

from restpoint._export.smoke_child import try_folder
from restpoint._export.smoke_child.findings import SmokeRequest

fields = json.loads(sys.argv[1])
answer = Path(fields.pop("answer"))
found = try_folder(SmokeRequest(**fields))
answer.write_text(json.dumps({"checks": found.checks, "sample": found.sample, "sample_path": found.sample_path}))
