"""An export appears whole or not at all, and changes nothing that is not its own."""

import os
import shutil
import signal
import threading
from contextlib import contextmanager
from itertools import count

import pytest
import torch

import restpoint
from support import models, processes
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, export_and_die, failing_at
from support.files import read_files, tensors_in
from support.models import saved


def but_manifest(folder):
    return {key: data for key, data in read_files(folder).items() if key != "restpoint.json"}


def test_an_existing_destination_is_refused(weights_file, base, out):
    export(weights_file, out, base=base)
    before = read_files(out)
    done = cli("export", weights_file, out)
    assert done.code == 1
    assert "--overwrite" in done.err
    assert read_files(out) == before
    assert cli("export", weights_file, out / "config.json", "--overwrite").code == 1
    assert read_files(out) == before


def test_an_empty_folder_is_filled_and_nothing_is_left_beside_it(weights_file, out):
    out.mkdir()
    export(weights_file, out)
    assert sorted(os.listdir(out)) == ["model.safetensors", "restpoint.json"]
    assert os.listdir(out.parent) == ["out"]


def test_overwrite_takes_stale_shards_and_bundles_and_keeps_the_users_files(weights_file, base, tmp_path, out):
    export(weights_file, out, base=base, max_shard_size="10kB", bundle={"tower": base, "audio": base})
    mine = {"chat_template_notes.txt": "a", ".git/HEAD": "b", "tower/notes.md": "c"}
    for key, text in mine.items():
        (out / key).parent.mkdir(exist_ok=True)
        (out / key).write_text(text)
    (out / "link").symlink_to(base)
    export(weights_file, out, base=base, overwrite=True)
    export(weights_file, tmp_path / "fresh", base=base)
    assert read_files(out).keys() == read_files(tmp_path / "fresh").keys() | mine.keys()
    assert {key: (out / key).read_text() for key in mine} == mine
    assert (out / "link").readlink() == base
    assert not (out / "audio").exists()
    assert sorted(os.listdir(tmp_path)) == ["fresh", "out"]
    assert read_files(base)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_users_file_is_neither_replaced_nor_left_to_shadow_the_export(name, weights_file, base, out):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(restpoint.CheckpointError, match=f"holds {name}, which no export wrote"):
        export(weights_file, out, base=base, overwrite=True, max_shard_size="10kB")
    assert os.listdir(out) == [name]
    assert (out / name).read_text() == "mine"


def test_the_source_and_the_base_are_never_the_destination(weights_file, base, tmp_path):
    source = export(weights_file, tmp_path / "holder" / "source", base=base).location
    stock = export(weights_file, tmp_path / "stock", base=base).location
    (tmp_path / "link").symlink_to(stock)
    before = read_files(tmp_path)
    for place in (source, f"{source}/inner", tmp_path / "holder", stock, f"{stock}/../stock/x", tmp_path / "link"):
        done = cli("export", source, place, "--base", stock, "--overwrite")
        assert done.code == 1
        assert "must not change" in done.err
    assert read_files(tmp_path) == before


def test_a_checkpoint_is_never_overwritten(weights_file, out):
    restpoint.save(out, {"model": torch.nn.Linear(2, 2)})
    before = read_files(out)
    with pytest.raises(restpoint.CheckpointError, match="is a checkpoint"):
        export(weights_file, out, overwrite=True)
    assert read_files(out) == before


def test_a_symlink_stays_one_and_the_working_folder_stays_usable(weights_file, tmp_path, out, monkeypatch):
    export(weights_file, out)
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(out)
    export(weights_file, tmp_path / "link", overwrite=True, dtype="fp16")
    assert (tmp_path / "link").is_symlink()
    assert tensors_in(".")["lm_head.weight"].dtype == torch.float16


@pytest.mark.parametrize(("moves", "earlier"), [("exchange", False), ("exchange", True), ("none", False)])
@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.slow
def test_a_fault_at_any_step_leaves_a_whole_export_or_none(fault, moves, earlier, weights_file, base, tmp_path):
    options = {"base": base, "max_shard_size": "20kB", "overwrite": earlier}
    new = but_manifest(export(weights_file, tmp_path / "new", **options).location)
    export(weights_file, tmp_path / "old", base=base, dtype="fp16")
    (tmp_path / "old" / "notes.txt").write_text("mine")
    old = but_manifest(tmp_path / "old")
    new |= {"notes.txt": old["notes.txt"]} if earlier else {}

    def full():
        raise restpoint.StorageError("the disk is full")

    for number in count():
        out = tmp_path / str(number) / "out"
        if earlier:
            shutil.copytree(tmp_path / "old", out)
        if fault == "kill":
            status = processes.run(export_and_die, number, moves, weights_file, out, options)
            assert status in (0, -signal.SIGKILL)
        else:
            status = 0
            try:
                with failing_at(number, full, moves):
                    export(weights_file, out, **options)
            except restpoint.StorageError:
                status = 1
        found = {key: data for key, data in but_manifest(out).items() if "restpoint" not in key}
        if (out / "restpoint.json").exists():
            assert found in (new, old)
            assert cli("verify", out).code == 0
        else:
            assert not earlier
            assert status
            assert "config.json" not in found or found == new
            assert not found or cli("verify", out).code != 0
        if earlier or not (out / "restpoint.json").exists():
            with failing_at(-1, None, moves):
                export(weights_file, out, **options)
            assert but_manifest(out) == new
            assert os.listdir(out.parent) == ["out"]
        if status == 0:
            break
    assert number > 8


@pytest.mark.parametrize("moves", ["none", "rename"])
def test_overwrite_is_refused_where_it_could_break_the_earlier_export(moves, weights_file, out):
    with failing_at(-1, None, moves):
        export(weights_file, out)
        before = read_files(out)
        with pytest.raises(restpoint.CheckpointError, match="cannot swap"):
            export(weights_file, out, overwrite=True, dtype="fp16")
    assert read_files(out) == before


@pytest.mark.parametrize("moves", ["exchange", "none"])
def test_two_exports_to_one_place_cannot_mix(moves, weights_file, tmp_path, out):
    other = saved(models.gpt2(seed=2), tmp_path / "other.pt")
    writing, go_on = threading.Event(), threading.Event()

    @contextmanager
    def pause(label, total):
        writing.set()
        assert go_on.wait(processes.TIMEOUT)
        yield lambda count: None

    with failing_at(-1, None, moves):
        first = threading.Thread(target=export, args=(weights_file, out), kwargs={"progress": pause})
        first.start()
        assert writing.wait(processes.TIMEOUT)
        with pytest.raises(restpoint.BusyError, match=str(os.getpid())):
            export(other, out, overwrite=True)
        go_on.set()
        first.join()
    assert_same_weights(tensors_in(out), models.gpt2(seed=1))


def test_a_writer_that_locks_cannot_see_stops_the_commit(weights_file, out):
    @contextmanager
    def intrude(label, total):
        (out / "restpoint.unfinished.json").write_text('{"files": ["model.safetensors"], "folder": "export other"}')
        yield lambda count: None

    with failing_at(-1, None, "none"), pytest.raises(restpoint.BusyError, match="taken over"):
        export(weights_file, out, progress=intrude)
    assert not (out / "restpoint.json").exists()


def test_progress_adds_up_to_its_total(weights_file, base, out):
    seen = []

    @contextmanager
    def watch(label, total):
        yield seen.append
        assert sum(seen) == total

    assert export(weights_file, out, base=base, progress=watch).summary.bytes == sum(seen)


def test_config_only_is_no_whole_export_and_deletes_no_weights(weights_file, base, out):
    assert "not a whole export" in cli("export", weights_file, out, "--base", base, "--config-only").out
    assert {"config.json", "tokenizer.json"} < read_files(out).keys()
    assert not (out / "restpoint.json").exists()
    assert not list(out.glob("model*"))
    assert cli("verify", out).code != 0
    export(weights_file, out, base=base, overwrite=True)
    assert not (out / "restpoint.config-only.json").exists()
    with pytest.raises(restpoint.CheckpointError, match="would delete its weights"):
        export(weights_file, out, base=base, overwrite=True, config_only=True)
