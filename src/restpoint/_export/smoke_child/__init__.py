"""The child process of a smoke test. Only this package loads a model's weights with its library."""

import json
from pathlib import Path

from restpoint._export.smoke_child.findings import SmokeFindings, SmokeRequest


def try_folder(request: SmokeRequest) -> SmokeFindings:
    """Load and run the folder with the library that its config names."""
    findings = SmokeFindings(Path(request.samples))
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
