"""Power cuts: a copy of a mounted ext4 image holds just what had reached the disk at that moment.

All of this runs in a child with mounts of its own, which go when it ends.
"""

import ctypes
import logging
import os
import stat
import subprocess
import threading
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load

import restpoint
from support.cli import cli
from support.exports import failing_at
from support.faults import write_small_files_in_parallel
from support.scripts import storage as jobs

SIZE, CHUNK = 8 << 20, 64 << 10
_CLONE_NEWNS = 0x20000


class Disk:
    def __init__(self, folder, mkfs):
        self.image, self.point = folder / "image", folder / "mount"
        self.point.mkdir()
        self.cuts = {}
        self.reported = 0
        """What the code under test has so far said to be durable."""
        self._chunks = {}
        self._lock = threading.RLock()
        self.image.write_bytes(bytes(SIZE))
        options = ["-b", "1024", "-O", "has_journal", "-E", "lazy_itable_init=0,lazy_journal_init=0"]
        subprocess.run([mkfs, "-q", *options, self.image], check=True)

    @contextmanager
    def mounted(self):
        # ext4's own help for programs that forget an fsync is off, and it commits its journal only when asked.
        subprocess.run(["mount", "-o", "loop,noauto_da_alloc,commit=600", self.image, self.point], check=True)
        try:
            yield self.point
        finally:
            subprocess.run(["umount", self.point], check=True)

    def report(self, number):
        with self._lock:
            self.reported = number
            self._cut(f"reporting {number}")

    @contextmanager
    def cutting(self, *, commit_journal, without_fsync_of):
        """Cut around every call that changes a name or syncs. A journal commit puts names on disk ahead of data."""
        fsync = os.fsync
        bystander = os.open(self.point / "bystander", os.O_WRONLY | os.O_CREAT)

        def cut(moment):
            if commit_journal:
                os.pwrite(bystander, b"x", os.fstat(bystander).st_size)
                fsync(bystander)
            self._cut(moment)

        def watched(name, real):
            def call(*args, **kwargs):
                with self._lock:
                    if name == "fsync":
                        cut("before fsync")
                        if without_fsync_of == ("folders" if stat.S_ISDIR(os.fstat(args[0]).st_mode) else "files"):
                            return None
                    result = real(*args, **kwargs)
                    if name != "write":
                        cut(f"after {name}{args}")
                    return result

            return call

        from restpoint._stores import files

        with pytest.MonkeyPatch.context() as patch:
            for name in ("write", "fsync", "replace", "rename", "link", "unlink", "rmdir"):
                patch.setattr(os, name, watched(name, getattr(os, name)))
            patch.setattr(files, "exchange", watched("exchange", files.exchange))
            try:
                yield
            finally:
                os.close(bystander)

    def _cut(self, moment):
        with self.image.open("rb") as image:
            chunks = tuple(self._chunks.setdefault(chunk, chunk) for chunk in iter(lambda: image.read(CHUNK), b""))
        self.cuts.setdefault((chunks, self.reported), moment)

    def after_each_cut(self, check):
        """Boot from each cut, the latest first. Cuts that left the same files are checked once."""
        seen = set()
        for (chunks, reported), moment in reversed(self.cuts.items()):
            with self.image.open("wb") as image:
                image.truncate(SIZE)
                for number, chunk in enumerate(chunks):
                    if chunk.count(0) != CHUNK:
                        os.pwrite(image.fileno(), chunk, number * CHUNK)
            with self.mounted() as point:
                paths = sorted(path for path in point.rglob("*") if path.name != "bystander")
                found = (reported, *((path, path.is_file() and path.read_bytes()) for path in paths))
                if found not in seen:
                    seen.add(found)
                    try:
                        check(point, reported)
                    except (AssertionError, restpoint.CheckpointError) as error:
                        return len(seen), f"{moment}, with {reported} reported: {error!r}"
        return len(seen), None


class Training:
    """Three saves into a new run: the second thins the first, and the third deletes it."""

    keep = restpoint.Keep(last=2, full=1)

    def prepare(self, point):
        pass

    def work(self, point, report):
        def wait(run, step):
            run.wait()
            report(step - 1)

        jobs.resume_and_train(point / "runs/a", 3, every=1, keep=self.keep, each=wait)
        report(3)

    def check(self, point, reported):
        run = point / "runs/a"
        if reported or any(run.glob("*/restpoint.json")):
            assert restpoint.open(run).step >= reported
            assert (done := cli("verify", run)).code == 0, done
        weights, first = jobs.resume_and_train(run, 4, every=4, keep=self.keep)
        assert first >= reported
        assert jobs.same(weights, jobs.unbroken(4))
        assert len((run / "metrics.jsonl").read_text().splitlines()) == 4
        assert all((folder / "restpoint.json").exists() for folder in run.glob("checkpoint-*"))


class Pruning(Training):
    """`restpoint prune`, which deletes one checkpoint and thins another."""

    def prepare(self, point):
        jobs.resume_and_train(point / "runs/a", 3, every=1)

    def work(self, point, report):
        assert (done := cli("prune", point / "runs/a", "--keep", 2, "--full", 1)).code == 0, done

    def check(self, point, reported):
        assert [checkpoint.step for checkpoint in restpoint.checkpoints(point / "runs/a")][-2:] == [2, 3]
        super().check(point, 3)


class Heads:
    def prepare(self, point):
        pass

    def work(self, point, report):
        model = jobs.new_state()["model"]
        for number in (1, 2):
            torch.nn.init.constant_(model[2].weight, number)
            restpoint.save_head(point / "heads/spam.safetensors", model, modules=["2"])
            report(number)

    def check(self, point, reported):
        if reported or (point / "heads/spam.safetensors").exists():
            model = jobs.new_state()["model"]
            restpoint.load_head(point / "heads/spam.safetensors", model)
            assert model[2].weight.unique().tolist() in ([max(1, reported)], [reported + 1]), "it is an earlier head"
        self.work(point, lambda number: None)


class Exporting:
    """A first export, and a second over it."""

    def prepare(self, point):
        jobs.resume_and_train(point / "run", 2, every=1)

    def work(self, point, report):
        for step in (1, 2):
            restpoint.open(point / "run", step=step).export(point / "out/model", overwrite=True)
            report(step)

    def check(self, point, reported):
        export = point / "out/model"
        if reported or any(export.glob("*")):
            assert (done := cli("verify", export)).code == 0, done
            weights = load((export / "model.safetensors").read_bytes())
            assert any(jobs.same(weights, jobs.unbroken(step)) for step in (1, 2) if step >= reported)
        restpoint.open(point / "run").export(export, overwrite=True)


class Copying(Exporting):
    def work(self, point, report):
        assert cli("copy", point / "run/checkpoint-2", point / "copy").code == 0
        report(1)

    def check(self, point, reported):
        if reported or (point / "copy/restpoint.json").exists():
            assert (done := cli("verify", point / "copy")).code == 0, done
        self.work(point, lambda number: None)


class ExportingInPlace(Exporting):
    """An export to storage that cannot move a folder."""

    def work(self, point, report):
        with failing_at(-1, None, "none"):
            restpoint.open(point / "run").export(point / "out")
        report(1)

    def check(self, point, reported):
        if not (reported or (point / "out/restpoint.json").exists()):
            self.work(point, lambda number: None)
        assert (done := cli("verify", point / "out")).code == 0, done
        assert jobs.same(load((point / "out/model.safetensors").read_bytes()), jobs.unbroken(2))


class Saving:
    """`restpoint.save`, which belongs to no run."""

    def prepare(self, point):
        pass

    def work(self, point, report):
        restpoint.save(point / "out/saved", jobs.new_state())
        report(1)

    def check(self, point, reported):
        saved = point / "out/saved"
        if not (reported or (saved / "restpoint.json").exists()):
            self.work(point, lambda number: None)
        assert (done := cli("verify", saved)).code == 0, done
        assert jobs.same(dict(restpoint.open(saved).weights()), jobs.unbroken(0))


class SavingInParallel(Saving):
    """The same, with files that are allocated first and written on several streams."""

    def work(self, point, report):
        with pytest.MonkeyPatch.context() as patch:
            write_small_files_in_parallel(patch)
            super().work(point, report)


def cut_power(results, folder, mkfs, scenario, **faults):
    """Sends how many different outcomes were checked, and the first that was wrong; or why it cannot mount."""
    logging.getLogger("restpoint").setLevel(logging.ERROR)
    if ctypes.CDLL(None).unshare(_CLONE_NEWNS):
        return results.put("needs the right to mount (root)")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    disk = Disk(folder, mkfs)
    try:
        with disk.mounted():
            pass
    except subprocess.CalledProcessError:
        return results.put("needs a loop device")
    with disk.mounted() as point:
        scenario.prepare(point)
    with disk.mounted() as point, disk.cutting(**faults):
        scenario.work(point, disk.report)
    return results.put(disk.after_each_cut(scenario.check))
