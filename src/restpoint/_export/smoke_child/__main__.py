"""Runs the smoke test that one JSON file asks for, and writes the findings to another."""

import json
import sys
from pathlib import Path

import msgspec

from restpoint._export.smoke_child import stages
from restpoint._export.smoke_child.findings import SmokeRequest

request, answer = map(Path, sys.argv[1:])
for found in stages(msgspec.json.decode(request.read_bytes(), type=SmokeRequest)):
    answer.write_text(json.dumps({"checks": found.checks, "sample": found.sample, "sample_path": found.sample_path}))
