"""A run finds damaged and unfinished checkpoints, falls back past them, and keeps them."""

import json
import os
import shutil
import signal

import msgspec
import pytest

import restpoint
from restpoint import CheckpointError, DamagedError, StorageError
from restpoint._format import manifest
from restpoint._format.blobs import blob_at
from restpoint._stores import LocalStore
from support import processes
from support.comparing import same, stored_state
from support.files import flip_bit, read_run_files
from support.runs import names, steps
from support.scripts.loops import die_while_writing
from support.training import tiny_state, train

FILES = ["model.safetensors", "state/tensors.safetensors", "state/values.json", "restpoint.json"]
FAULTS = {
    "flipped": lambda path: flip_bit(path, -20),
    "flipped at the start": lambda path: flip_bit(path, 12),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 9),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": os.unlink,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    location = tmp_path_factory.mktemp("original")
    train(location, 3, every=1)
    return location


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("file", FILES)
def test_damage_is_named_and_kept_and_the_run_falls_back(run, original, said, file, fault):
    FAULTS[fault](run / "checkpoint-3" / file)
    left = read_run_files(run / "checkpoint-3")
    with pytest.raises(CheckpointError, match=f"{file}|manifest"):
        restpoint.open(run / "checkpoint-3").verify()
    resumed, _ = train(run, 3, keep=1)
    assert resumed.resumed_from.step == 2
    assert "checkpoint-3" in said()
    assert file in said() or "no restpoint manifest" in said()
    assert names(run) == ["checkpoint-3", "checkpoint-3-2"]
    assert left.items() <= read_run_files(run / "checkpoint-3").items()
    assert stored_state(run) == stored_state(original)


def test_every_flipped_bit_of_a_manifest_is_damage(run):
    path = run / "checkpoint-3/restpoint.json"
    data = path.read_bytes()

    class Flipped(LocalStore):
        def read_into(self, key, start, buffer):
            buffer[:] = data
            buffer[position // 8] ^= 1 << position % 8
            return len(data)

    blob = blob_at(Flipped(str(path.parent)), path.name)
    for position in range(8 * len(data)):  # noqa: B007
        with pytest.raises(DamagedError):
            manifest.read_manifest(blob)


def test_no_damaged_byte_reaches_a_live_tensor(run):
    flip_bit(run / "checkpoint-3/model.safetensors")
    state, fresh = tiny_state(seed=5), tiny_state(seed=5)
    with pytest.raises(DamagedError, match="partly overwritten"):
        restpoint.open(run).restore(state)
    assert same(state["model"].state_dict(), fresh["model"].state_dict())
    with pytest.raises(DamagedError, match=r"model\.safetensors"):
        restpoint.open(run).weights()["0.weight"]


def test_a_run_that_can_resume_from_none_raises_and_changes_nothing(run):
    flip_bit(run / "checkpoint-1/restpoint.json", 99)
    flip_bit(run / "checkpoint-2/model.safetensors")
    (run / "checkpoint-3/state/values.json").unlink()
    before = read_run_files(run)
    with pytest.raises(DamagedError, match=r"(?s)none of them.*restpoint verify"):
        train(run, 5, keep=1)
    assert read_run_files(run) == before


def test_a_repaired_checkpoint_counts_again(run):
    flip_bit(run / "checkpoint-3/model.safetensors")
    train(run, 0)
    assert restpoint.open(run).step == 2
    flip_bit(run / "checkpoint-3/model.safetensors")
    assert train(run, 0)[0].step == 3
    assert restpoint.open(run).step == 3


def test_after_a_fallback_the_newest_is_not_the_highest_step(tmp_path):
    train(tmp_path, 1)
    train(tmp_path, 50)
    flip_bit(tmp_path / "checkpoint-50/model.safetensors")
    train(tmp_path, 2, keep=1)
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-50"]
    assert restpoint.open(tmp_path).step == 2


def test_order_does_not_come_from_names_or_times(tmp_path):
    train(tmp_path, 11, every=1, keep=4)
    for path in tmp_path.rglob("*"):
        os.utime(path, (1, 1))
    assert steps(tmp_path) == [8, 9, 10, 11]


def test_an_unreadable_file_is_no_proof_of_damage(run, monkeypatch):
    opened = os.open

    def refuse(path, *args):
        if str(path).endswith("checkpoint-3/model.safetensors"):
            raise PermissionError(13, "Permission denied")
        return opened(path, *args)

    before = read_run_files(run)
    monkeypatch.setattr(os, "open", refuse)
    with pytest.raises(StorageError, match="Permission denied"):
        train(run, 4)
    assert read_run_files(run) == before


def test_opening_a_run_does_not_pass_over_a_damaged_manifest_silently(run):
    flip_bit(run / "checkpoint-3/restpoint.json", 200)
    with pytest.raises(DamagedError, match="checkpoint-2 is the next newest"):
        restpoint.open(run)


def rewrite(path, change):
    parsed = manifest.read_manifest(blob_at(LocalStore(str(path.parent)), path.name))
    change(parsed)
    path.write_bytes(manifest.encode_manifest(parsed))


def test_a_newer_format_stops_the_run_and_nothing_changes(run):
    rewrite(run / "checkpoint-3/restpoint.json", lambda parsed: parsed.contents.entries[0].details.update(format=99))
    before = read_run_files(run)
    for attempt in (lambda: restpoint.open(run), lambda: train(run, 5, keep=1)):
        with pytest.raises(CheckpointError, match=r"format 99.*Upgrade"):
            attempt()
    assert read_run_files(run) == before


@pytest.mark.parametrize("text", ['{"name": "another tool"}', "[1]", "[" * 100_000, "<html>"])
def test_a_foreign_manifest_is_refused(run, text):
    (run / "checkpoint-3/restpoint.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"restpoint\.json"):
        restpoint.open(run / "checkpoint-3")


@pytest.mark.parametrize("name", ["../../precious", "/etc/hostname", "state/../../../precious"])
def test_a_name_that_leads_out_of_the_folder_is_neither_read_nor_deleted(run, name):
    (run.parent / "precious").write_text("mine")
    rewrite(run / "checkpoint-1/restpoint.json", lambda parsed: setattr(parsed.contents.files[0], "name", name))
    with pytest.raises(DamagedError, match="leads out of the folder"):
        restpoint.open(run, step=1).weights()
    train(run, 4, keep=1)
    assert (run.parent / "precious").exists()
    assert names(run) == ["checkpoint-1", "checkpoint-4"]


@pytest.mark.parametrize("chunks", [b"[]", b"[[9,0,[0,0],[8,4]]]", b"[[0,0,[1,0],[8,4]]]", b"[[0,99999,[0,0],[8,4]]]"])
def test_chunks_that_do_not_add_up_are_damage(run, chunks):
    path = run / "checkpoint-3/restpoint.json"
    rewrite(path, lambda parsed: setattr(parsed.contents.entries[0].tensors[0], "chunks", msgspec.Raw(chunks)))
    with pytest.raises(DamagedError):
        restpoint.open(run).weights()["0.weight"]


def test_a_manifest_that_an_editor_saved_again_still_reads(run, original):
    path = run / "checkpoint-3/restpoint.json"
    text = json.dumps(dict(reversed(json.loads(path.read_text()).items())), indent=2)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert stored_state(run) == stored_state(original)


def test_what_is_not_ours_is_never_deleted(run, tmp_path, said):
    train(tmp_path / "other", 7)
    shutil.copytree(tmp_path / "other/checkpoint-7", run / "checkpoint-7")
    for name in ("checkpoint-best", "checkpoint-best-5", "backup-checkpoint-3", "checkpoint-900"):
        shutil.copytree(run / "checkpoint-3", run / name)
    (run / "checkpoint-80").mkdir()
    for name in (".DS_Store", "checkpoint-80/notes.txt", "checkpoint-1/notes.txt", "checkpoint-2/state/notes.txt"):
        (run / name).write_text("mine")
    before = read_run_files(run)
    resumed, _ = train(run, 7, keep=1)
    gone = {key.split("/")[0] for key in before.keys() - read_run_files(run).keys()}
    assert resumed.resumed_from.step == 3
    assert gone == {"checkpoint-1", "checkpoint-2", "checkpoint-3"}
    assert sum(data == b"mine" for data in read_run_files(run).values()) == 4
    assert restpoint.open(run).location.endswith("checkpoint-7-2")
    assert "checkpoint-80" in said()


def test_a_checkpoint_renamed_in_mid_run_is_the_users(tmp_path):
    with restpoint.Run(tmp_path, {}, every=1, keep=1) as run:
        run.advance()
        run.wait()
        (tmp_path / "checkpoint-1").rename(tmp_path / "best")
        run.advance()
    assert names(tmp_path) == ["best", "checkpoint-2"]
    assert restpoint.open(tmp_path / "best").verify()


@pytest.mark.parametrize("file_number", [1, 3])
def test_a_kill_in_mid_save_leaves_the_last_checkpoint(tmp_path, file_number):
    assert processes.run(die_while_writing, tmp_path, file_number) == -signal.SIGKILL
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2"]
    assert steps(tmp_path) == [1]
    with pytest.raises(CheckpointError):
        restpoint.open(tmp_path / "checkpoint-2")
    assert train(tmp_path, 1)[0].step == 1
    assert names(tmp_path) == ["checkpoint-1"]


def test_a_manifest_torn_under_its_marker_is_unfinished_not_damaged(tmp_path):
    assert processes.run(die_while_writing, tmp_path, 3) == -signal.SIGKILL
    (tmp_path / "checkpoint-2/restpoint.json").write_bytes((tmp_path / "checkpoint-1/restpoint.json").read_bytes()[:99])
    assert train(tmp_path, 1)[0].step == 1
    assert names(tmp_path) == ["checkpoint-1"]
