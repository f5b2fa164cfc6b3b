import inspect
import subprocess
import sys

import restpoint


def test_the_public_names_are_these():
    assert sorted(restpoint.__all__) == [
        *("BusyError", "Checkpoint", "CheckpointError", "DamagedError", "Keep", "MismatchError", "NotFoundError"),
        *("Preempted", "Run", "StorageError", "checkpoints", "claim", "copy", "diff", "follow", "load_head"),
        *("memory", "open", "prune", "resumable", "save", "save_head", "trainable"),
    ]
    assert all(getattr(restpoint, name) for name in restpoint.__all__)


def test_the_public_members_are_these():
    def members(kind):
        return [name for name in dir(kind) if not name.startswith("_")]

    assert members(restpoint.Run) == ["advance", "log", "resumed_from", "save", "step", "steps", "stop", "wait"]
    assert members(restpoint.Checkpoint) == [
        *("config", "export", "location", "log", "metrics", "pin", "restore", "step", "unpin", "verify", "weights")
    ]
    assert list(inspect.signature(restpoint.Run).parameters) == [
        *(
            "location",
            "state",
            "every",
            "keep",
            "mirror",
            "init",
            "resume_from",
            "skip",
            "grow",
            "apply_edits",
            "config",
        ),
        *("overlap", "trackers", "progress", "signals", "on_commit", "snapshot_memory", "timeout"),
    ]


def test_there_is_one_tree_of_errors():
    errors = [getattr(restpoint, name) for name in restpoint.__all__ if name.endswith("Error")]
    assert all(issubclass(error, restpoint.CheckpointError) for error in errors)
    assert issubclass(restpoint.Preempted, SystemExit)


def test_opening_and_verifying_import_no_torch(tmp_path):
    restpoint.save(tmp_path / "c", {"numbers": [1, 2]})
    code = "import sys, restpoint; restpoint.open(sys.argv[1]).verify(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "c"]).returncode == 0
