"""Smoke-tests a folder: its own library loads and runs it in a fresh, offline process with an empty cache."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass

from restpoint._errors import NotFoundError
from restpoint._export.folder import ModelFolder, open_folder
from restpoint._export.processors import processor_files
from restpoint._format.blobs import Blob
from restpoint._format.reader import Check
from restpoint._log import option
from restpoint._native.stream import StreamWriter, copy_parts
from restpoint._progress import no_progress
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


def run_folder(
    store: Store, *, base: str | Store | None = None, device: str | None = None, trust_remote_code: bool = False
) -> SmokeTest:
    """Load and run the model in a folder. An adapter runs on `base`, which defaults to the one that it names."""
    with tempfile.TemporaryDirectory(prefix="restpoint-smoke-test-") as scratch:
        folder = ModelFolder(store)
        base_path = None
        if adapter := folder.config("adapter_config.json"):
            if not (name := base or adapter.get("base_model_name_or_path")):
                return _not_checked(f"an adapter runs on its base, and this one names none: give {option('base')}")
            try:
                found = open_folder(name, None if base else adapter.get("revision"))
            except NotFoundError as error:
                return _not_checked(f"an adapter runs on its base: {error} Give {option('base')}.")
            needed = ["config.json", *found.weight_files, *processor_files(found), *found.side_files()]
            base_path = _on_disk(found.store, needed, os.path.join(scratch, "base"))
        keys = [] if isinstance(store, LocalStore) else [k for k in store.walk() if not k.startswith(("state/", "."))]
        request: dict[str, object] = {
            "folder": _on_disk(store, keys, os.path.join(scratch, "model")),
            "base": base_path,
            "device": device,
            "trust_remote_code": trust_remote_code,
            # The child cannot know whether it was started from Python or by the command.
            "base_option": option("base"),
            "trust_option": option("trust_remote_code", True),
        }
        return _ask_child(request, scratch)


def environment(cache: str) -> dict[str, str]:
    """Return the child's environment: offline, with an empty cache, and outside any distributed job."""
    kept = {name: value for name, value in os.environ.items() if not _HIDDEN.fullmatch(name)}
    paths = [os.path.abspath(path) for path in kept.get("PYTHONPATH", "").split(os.pathsep) if path]
    return kept | {"HF_HOME": cache, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}


def _ask_child(request: dict[str, object], scratch: str) -> SmokeTest:
    answers = LocalStore(scratch)
    samples = LocalStore(tempfile.mkdtemp(prefix="restpoint-sample-"))
    request = request | {"samples": samples.location, "answer": answers.locate("answer.json")}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "restpoint._export.smoke_child", json.dumps(request)],
            cwd=scratch,
            env=environment(os.path.join(scratch, "cache")),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return _not_checked(f"it was still running after {TIMEOUT // 60} minutes")
    finally:
        samples.remove_folder("")
    if answers.size("answer.json") is None:
        if child.returncode == -signal.SIGKILL:
            return _not_checked("the process was killed, probably for lack of memory")
        last = child.stderr.strip().rpartition("\n")[2]
        return SmokeTest([Check("loads", "failed", f"the process ended with status {child.returncode}. {last}")])
    answer = json.loads(answers.read("answer.json"))
    return SmokeTest([Check(*check) for check in answer["checks"]], answer["sample"], answer["sample_path"])


def _on_disk(store: Store, keys: Iterable[str], spare: str) -> str:
    """Return a local folder with these files. Libraries read only from disk, so other storage is copied to `spare`."""
    if isinstance(store, LocalStore):
        return store.location
    with StreamWriter(LocalStore(spare), no_progress) as writer:
        for key in dict.fromkeys(keys):
            if (size := store.size(key)) is not None:
                writer.write(key, copy_parts(Blob(store, key, size)))
    return spare


def _not_checked(reason: str) -> SmokeTest:
    return SmokeTest([Check("runs", "not checked", reason)])
