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
from support import export_models as models
from support import processes
from support.cli import cli
from support.export_models import contents, export, failing_at, saved


def but_manifest(folder):
    return {key: digest for key, digest in contents(folder).items() if key != "restpoint.json"}


def test_an_existing_destination_is_refused(trained, base, out):
    export(trained, out, base=base)
    before = contents(out)
    done = cli("export", trained, out)
    assert done.code == 1 and "--overwrite" in done.err and contents(out) == before
    assert cli("export", trained, out / "config.json", "--overwrite").code == 1 and contents(out) == before


def test_an_empty_folder_is_filled_and_nothing_is_left_beside_it(trained, out):
    out.mkdir()
    export(trained, out)
    assert sorted(os.listdir(out)) == ["model.safetensors", "restpoint.json"] and os.listdir(out.parent) == ["out"]


def test_overwrite_takes_stale_shards_and_bundles_and_keeps_the_users_files(trained, base, tmp_path, out):
    export(trained, out, base=base, max_shard_size="10kB", bundle={"tower": base, "audio": base})
    mine = {"chat_template_notes.txt": "a", ".git/HEAD": "b", "tower/notes.md": "c"}
    for key, text in mine.items():
        (out / key).parent.mkdir(exist_ok=True)
        (out / key).write_text(text)
    (out / "link").symlink_to(base)
    export(trained, out, base=base, overwrite=True)
    export(trained, tmp_path / "fresh", base=base)
    assert contents(out).keys() == contents(tmp_path / "fresh").keys() | mine.keys()
    assert {key: (out / key).read_text() for key in mine} == mine
    assert (out / "link").readlink() == base and not (out / "audio").exists()
    assert sorted(os.listdir(tmp_path)) == ["fresh", "out"] and contents(base)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_users_file_is_neither_replaced_nor_left_to_shadow_the_export(name, trained, base, out):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(restpoint.CheckpointError, match=f"holds {name}, which no export wrote"):
        export(trained, out, base=base, overwrite=True, max_shard_size="10kB")
    assert os.listdir(out) == [name] and (out / name).read_text() == "mine"


def test_the_source_and_the_base_are_never_the_destination(trained, base, tmp_path):
    source = export(trained, tmp_path / "holder" / "source", base=base).location
    stock = export(trained, tmp_path / "stock", base=base).location
    (tmp_path / "link").symlink_to(stock)
    before = contents(tmp_path)
    for place in (source, f"{source}/inner", tmp_path / "holder", stock, f"{stock}/../stock/x", tmp_path / "link"):
        done = cli("export", source, place, "--base", stock, "--overwrite")
        assert done.code == 1 and "must not change" in done.err
    assert contents(tmp_path) == before


def test_a_checkpoint_is_never_overwritten(trained, out):
    restpoint.save(out, {"model": torch.nn.Linear(2, 2)})
    before = contents(out)
    with pytest.raises(restpoint.CheckpointError, match="is a checkpoint"):
        export(trained, out, overwrite=True)
    assert contents(out) == before


def test_a_symlink_stays_one_and_the_working_folder_stays_usable(trained, tmp_path, out, monkeypatch):
    export(trained, out)
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(out)
    export(trained, tmp_path / "link", overwrite=True, dtype="fp16")
    assert (tmp_path / "link").is_symlink()
    assert models.tensors_in(".")["lm_head.weight"].dtype == torch.float16


@pytest.mark.parametrize(("moves", "earlier"), [("exchange", False), ("exchange", True), ("none", False)])
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_step_leaves_a_whole_export_or_none(fault, moves, earlier, trained, base, tmp_path):
    options = {"base": base, "max_shard_size": "20kB", "overwrite": earlier}
    new = but_manifest(export(trained, tmp_path / "new", **options).location)
    export(trained, tmp_path / "old", base=base, dtype="fp16")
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
            status = processes.run(models.export_and_die, number, moves, trained, out, options)
            assert status in (0, -signal.SIGKILL)
        else:
            status = 0
            try:
                with failing_at(number, full, moves):
                    export(trained, out, **options)
            except restpoint.StorageError:
                status = 1
        found = {key: digest for key, digest in but_manifest(out).items() if "restpoint" not in key}
        if (out / "restpoint.json").exists():
            assert found in (new, old) and cli("verify", out).code == 0
        else:
            assert not earlier and status
            assert "config.json" not in found or found == new
            assert not found or cli("verify", out).code != 0
        if earlier or not (out / "restpoint.json").exists():
            with failing_at(-1, None, moves):
                export(trained, out, **options)
            assert but_manifest(out) == new and os.listdir(out.parent) == ["out"]
        if status == 0:
            break
    assert number > 8


@pytest.mark.parametrize("moves", ["none", "rename"])
def test_overwrite_is_refused_where_it_could_break_the_earlier_export(moves, trained, out):
    with failing_at(-1, None, moves):
        export(trained, out)
        before = contents(out)
        with pytest.raises(restpoint.CheckpointError, match="cannot swap"):
            export(trained, out, overwrite=True, dtype="fp16")
    assert contents(out) == before


@pytest.mark.parametrize("moves", ["exchange", "none"])
def test_two_exports_to_one_place_cannot_mix(moves, trained, tmp_path, out):
    other = saved(models.gpt2(seed=2), tmp_path / "other.pt")
    writing, go_on = threading.Event(), threading.Event()

    @contextmanager
    def pause(total):
        writing.set()
        assert go_on.wait(processes.TIMEOUT)
        yield lambda count: None

    with failing_at(-1, None, moves):
        first = threading.Thread(target=export, args=(trained, out), kwargs={"watch": pause})
        first.start()
        assert writing.wait(processes.TIMEOUT)
        with pytest.raises(restpoint.BusyError, match=str(os.getpid())):
            export(other, out, overwrite=True)
        go_on.set()
        first.join()
    models.assert_same_weights(models.tensors_in(out), models.gpt2(seed=1))


def test_a_writer_that_locks_cannot_see_stops_the_commit(trained, out):
    @contextmanager
    def intrude(total):
        (out / "restpoint.unfinished.json").write_text('{"files": ["model.safetensors"], "folder": "export other"}')
        yield lambda count: None

    with failing_at(-1, None, "none"), pytest.raises(restpoint.BusyError, match="taken over"):
        export(trained, out, watch=intrude)
    assert not (out / "restpoint.json").exists()


def test_progress_adds_up_to_its_total(trained, base, out):
    seen = []

    @contextmanager
    def watch(total):
        yield seen.append
        assert sum(seen) == total

    assert export(trained, out, base=base, watch=watch).summary.bytes == sum(seen)


def test_config_only_is_no_whole_export_and_deletes_no_weights(trained, base, out):
    assert "not a whole export" in cli("export", trained, out, "--base", base, "--config-only").out
    assert {"config.json", "tokenizer.json"} < contents(out).keys()
    assert not (out / "restpoint.json").exists() and not list(out.glob("model*")) and cli("verify", out).code != 0
    export(trained, out, base=base, overwrite=True)
    assert not (out / "restpoint.config-only.json").exists()
    with pytest.raises(restpoint.CheckpointError, match="would delete its weights"):
        export(trained, out, base=base, overwrite=True, config_only=True)
