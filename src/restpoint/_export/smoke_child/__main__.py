import json
import sys
from pathlib import Path

from restpoint._export.smoke_child import try_folder
from restpoint._export.smoke_child.findings import Request

fields = json.loads(sys.argv[1])
answer = Path(fields.pop("answer"))
found = try_folder(Request(**fields))
answer.write_text(json.dumps({"checks": found.checks, "sample": found.sample, "sample_path": found.sample_path}))
