"""The child process of a smoke test, which loads and runs an export and compares it with its source."""

import json
from collections.abc import Iterator
from pathlib import Path

from restpoint._export.smoke_child.findings import SAME_OUTPUTS, SmokeFindings, SmokeRequest
from restpoint._format.layouts import Layout, traits_of


def stages(request: SmokeRequest) -> Iterator[SmokeFindings]:
    """Yield the findings after the test of the folder, and again after the comparison, which takes more memory."""
    yield (findings := try_folder(request))
    if not request.comparisons or findings.failed:
        return
    if not any(comparison.source for comparison in request.comparisons):  # Saves importing torch.
        findings.add(SAME_OUTPUTS, "not checked", f"the source was not run: {request.comparisons[0].obstacle}")
    else:
        from restpoint._export.smoke_child.compare import compare_all

        compare_all(request, findings)
    yield findings


def try_folder(request: SmokeRequest) -> SmokeFindings:
    """Load and run the folder with the library that its config names."""
    findings = SmokeFindings(Path(request.samples))
    folder = Path(request.folder)
    config, lora = folder / "config.json", folder / traits_of(Layout.DIFFUSERS_LORA).file
    with findings.attempt("loads"):
        if (folder / "model_index.json").is_file():
            from restpoint._export.smoke_child.images import try_pipeline

            try_pipeline(request, findings)
        elif lora.is_file() and request.base:
            from restpoint._export.smoke_child.images import try_pipeline

            try_pipeline(request, findings, lora)
        elif config.is_file() and "_class_name" in json.loads(config.read_bytes()):
            from restpoint._export.smoke_child.images import try_component

            try_component(request, findings)
        elif config.is_file() or (folder / "adapter_config.json").is_file():
            from restpoint._export.smoke_child.language import try_model

            try_model(request, findings)
        else:
            findings.add("runs", "not checked", "the folder has no config that Transformers, Diffusers or PEFT loads")
    return findings
