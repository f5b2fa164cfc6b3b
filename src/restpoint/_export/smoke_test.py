"""Smoke-tests a folder: its own library loads and runs it in a fresh, offline process with an empty cache."""

import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from restpoint._adapters.detect import PEFT_CONFIG
from restpoint._adapters.parts import read_adapters
from restpoint._children import module_command
from restpoint._errors import NotFoundError
from restpoint._export.bases import enclosing_pipeline
from restpoint._export.folder import ModelFolder, open_folder
from restpoint._export.library.recipe import CannotLoadError, Scratch
from restpoint._export.smoke_child.findings import SAME_OUTPUTS, ModelPair, SmokeRequest
from restpoint._export.trained_config import config_for_loading
from restpoint._foreign.weights import main_files, read_weights
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Check
from restpoint._log import option
from restpoint._native.reader import NativeReader
from restpoint._stores import LocalStore, Store

TIMEOUT = 3600

# With these, a library would wait for ranks that never come, or find in a cache what the folder lacks.
_HIDDEN = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|ROLE_NAME"
    r"|(TORCHELASTIC|PET|ACCELERATE|FSDP|DEEPSPEED|SLURM|OMPI|PMIX?|MV2|MPI)_.*"
    r"|(HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS|DIFFUSERS|PYTORCH_TRANSFORMERS|PYTORCH_PRETRAINED_BERT)_.*"
)


@dataclass(frozen=True)
class SmokeTest:
    """The result of a smoke test."""

    checks: list[Check]
    sample: str | None = None
    """The text that the model wrote, or a line on what it made."""
    sample_path: str | None = None

    @property
    def ran(self) -> bool:
        """Whether the model could be loaded and run. That its source could not does not count against it."""
        return all(check.outcome != "not checked" or check.name == SAME_OUTPUTS for check in self.checks)


def run_folder(
    store: Store,
    *,
    base: str | Store | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    details: Mapping[str, dict[str, Any]] | None = None,
    comparisons: Sequence[ModelPair] = (),
    scratch: Scratch | None = None,
) -> SmokeTest:
    """Load and run the model in a folder. An adapter runs on `base`, which defaults to the one that it names.

    `details` are those of the folder's models, by sub-folder, if no manifest has them yet. A caller that has laid out
    `comparisons` passes its `scratch`.
    """
    with tempfile.TemporaryDirectory(prefix="restpoint-smoke-test-") as path:
        scratch, folder = scratch or Scratch(path), ModelFolder(store)
        if details is None:
            entries = NativeReader(store, store.list()).entries.values() if MANIFEST in folder.files else ()
            details = {entry.folder: entry.details for entry in entries if entry.role == "weights"}
        try:
            base_path = _base_on_disk(folder, base, details.get("", {}), scratch)
        except CannotLoadError as error:
            skipped = [Check(SAME_OUTPUTS, "not checked", "its base is not at hand")] if comparisons else []
            return SmokeTest([Check("runs", "not checked", str(error)), *skipped])
        request = SmokeRequest(
            scratch.copy_of(store),
            tempfile.mkdtemp(prefix="restpoint-sample-"),
            base_path,
            device,
            trust_remote_code,
            # The child cannot know whether it was started from Python or by the command.
            base_option=option("base"),
            trust_option=option("trust_remote_code", True),
            unused={name: list(own.get("unused", ())) for name, own in details.items()},
            comparisons=list(comparisons),
        )
        try:
            return _ask_child(request, path)
        finally:
            LocalStore(request.samples).remove_folder("")


def _base_on_disk(
    folder: ModelFolder, base: str | Store | None, details: dict[str, Any], scratch: Scratch
) -> str | None:
    """Lay out the base of a folder that is an adapter, with the config that it had in training."""
    settings = folder.config(PEFT_CONFIG)
    if settings is None:
        is_lora = base is not None and traits_of(Layout.DIFFUSERS_LORA).file in folder.files
        found = enclosing_pipeline(open_folder(base)) if base is not None and is_lora else None
        return scratch.pipeline_folder(found) if found and found.is_pipeline else None
    if not (name := base or settings.get("base_model_name_or_path")):
        raise CannotLoadError(f"an adapter runs on its base, and this one names none: give {option('base')}")
    try:
        found = open_folder(name, None if base else settings.get("revision"))
    except NotFoundError as error:
        raise CannotLoadError(f"an adapter runs on its base: {error} Give {option('base')}.") from error
    if not (files := main_files(folder)):
        raise CannotLoadError("the folder has an adapter's settings, but not its weights")
    entry = read_weights(folder, files[-1], "model")
    entry.details = details | {"config": settings}
    config = config_for_loading(entry, read_adapters(entry)[0], found)
    return scratch.model_folder(found.tensors, found, config or {}, found.side_files())


def environment(cache: str) -> dict[str, str]:
    """Return the child's environment: offline, with an empty cache, and outside any distributed job."""
    kept = {name: value for name, value in os.environ.items() if not _HIDDEN.fullmatch(name)}
    paths = [os.path.abspath(path) for path in kept.get("PYTHONPATH", "").split(os.pathsep) if path]
    return kept | {"HF_HOME": cache, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}


def _ask_child(request: SmokeRequest, scratch: str) -> SmokeTest:
    files = LocalStore(scratch)
    files.publish("request.json", msgspec.json.encode(request))
    try:
        child = subprocess.run(
            module_command("restpoint._export.smoke_child", files.locate("request.json"), files.locate("answer.json")),
            cwd=scratch,
            env=environment(os.path.join(scratch, "cache")),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        ending = Check("runs", "not checked", f"it was still running after {TIMEOUT // 60} minutes")
    else:
        last = child.stderr.strip().rpartition("\n")[2]
        ending = Check("loads", "failed", f"the process ended with status {child.returncode}. {last}")
        if child.returncode == -signal.SIGKILL:
            ending = Check("runs", "not checked", "the process was killed, probably for lack of memory")
    if files.size("answer.json") is None:
        return SmokeTest([ending])
    answer = json.loads(files.read("answer.json"))
    checks = [Check(*check) for check in answer["checks"]]
    if request.comparisons and not any(check.name == SAME_OUTPUTS or check.outcome == "failed" for check in checks):
        checks.append(Check(SAME_OUTPUTS, "not checked", ending.detail))
    return SmokeTest(checks, answer["sample"], answer["sample_path"])
