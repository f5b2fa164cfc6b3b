"""What runs in the fresh process of a trial. Only this package loads models with their libraries."""

import json
from pathlib import Path

from restpoint._export.smoke_child.findings import Findings, Request


def try_folder(request: Request) -> Findings:
    findings = Findings(Path(request.samples))
    folder = Path(request.folder)
    config = folder / "config.json"
    with findings.attempt("loads"):
        if (folder / "model_index.json").is_file():
            from restpoint._export.smoke_child.images import try_pipeline

            try_pipeline(request, findings)
        elif config.is_file() and "_class_name" in json.loads(config.read_bytes()):
            from restpoint._export.smoke_child.images import try_component

            try_component(request, findings)
        elif config.is_file() or (folder / "adapter_config.json").is_file():
            from restpoint._export.smoke_child.language import try_model

            try_model(request, findings)
        else:
            findings.add("runs", "not checked", "the folder has no config that Transformers, Diffusers or PEFT loads")
    return findings
