"""Modal Volumes. The client is real and contacts nothing; a folder of committed files stands for the service."""

import asyncio
import importlib.util
import os
import pickle
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib.util import find_spec
from unittest.mock import AsyncMock

import pytest
import torch

import restpoint
from restpoint.integrations.modal import on_volume
from support import processes
from support.cli import cli
from support.scripts import storage as jobs
from support.servers import free_port


class Service:
    """Keeps each commit. As on Modal, an open file fails a reload, and so a commit, which ends with one."""

    def __init__(self, folder):
        self.mount = folder / "mount"
        self.mount.mkdir()
        self.commits = [{}]
        self._loaded = 1

    def commit(self):
        self._refuse_open_files()
        self.commits.append({path: path.read_bytes() for path in self.mount.rglob("*") if path.is_file()})
        self._loaded = len(self.commits)

    def reload(self):
        self._refuse_open_files()
        if self._loaded != len(self.commits):
            self.start_container(len(self.commits))

    def start_container(self, commits):
        """What was not among the first so many commits is not there."""
        shutil.rmtree(self.mount)
        for path, data in self.commits[commits - 1].items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        self._loaded = commits

    def _refuse_open_files(self):
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(FileNotFoundError):
                if (path := os.readlink(f"/proc/self/fd/{descriptor}")).startswith(f"{self.mount}/"):
                    raise RuntimeError(f"there are open files preventing the operation: {path}")


@pytest.fixture
def service(tmp_path):
    return Service(tmp_path)


@pytest.fixture
def offline_modal(tmp_path, monkeypatch):
    if not find_spec("modal"):  # It must not be imported before these settings are made.
        pytest.skip("needs modal")
    monkeypatch.setenv("MODAL_SERVER_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MODAL_CONFIG_PATH", str(tmp_path / "modal.toml"))
    monkeypatch.setenv("MODAL_TOKEN_ID", "ak-dummy")
    monkeypatch.setenv("MODAL_TOKEN_SECRET", "as-dummy")


def test_data_is_committed_before_its_manifest_and_the_manifest_before_the_save_is_reported(service):
    reported = []

    def on_commit(checkpoint):
        reported.append(service.mount / f"run/checkpoint-{checkpoint.step}/restpoint.json" in service.commits[-1])

    jobs.resume_and_train(on_volume(service, service.mount / "run"), 6, keep=1, on_commit=on_commit)
    assert reported == [True] * 3
    last = service.mount / "run/checkpoint-6"
    first_with = next(number for number, files in enumerate(service.commits) if last / "restpoint.json" in files)
    data = {path: path.read_bytes() for path in last.rglob("*") if path.is_file() and path.name != "restpoint.json"}
    assert data.items() <= service.commits[first_with - 1].items()
    assert service.commits[-1].keys() == {path for path in service.mount.rglob("*") if path.is_file()}


def test_a_container_that_dies_after_any_commit_is_resumed(service):
    jobs.resume_and_train(on_volume(service, service.mount / "run"), 4, keep=1)
    history, firsts = service.commits, []
    for count in range(1, len(history) + 1):
        service.commits = history[:count]
        service.start_container(count)
        weights, first = jobs.resume_and_train(on_volume(service, service.mount / "run"), 5)
        assert jobs.same(weights, jobs.unbroken(5))
        firsts.append(first)
    assert firsts == sorted(firsts)
    assert set(firsts) == {0, 2, 4}


def test_a_reader_sees_what_another_container_has_committed_since(service):
    location = on_volume(service, service.mount / "run")
    jobs.resume_and_train(location, 2)
    earlier = len(service.commits)
    jobs.resume_and_train(location, 4)
    service.start_container(earlier)
    assert restpoint.open(service.mount / "run").step == 2
    assert restpoint.open(location).step == 4


def test_a_file_that_the_user_holds_open_is_named(service):
    with (service.mount / "train.log").open("w"), pytest.raises(restpoint.StorageError, match=r"train\.log.*another"):
        on_volume(service, service.mount / "run")


def test_no_rank_commits_while_another_has_a_file_open(service):
    ours, theirs = processes.context.Pipe()
    rank = processes.start(jobs.write_slowly_on_volume, str(service.mount), theirs)
    seen = []
    service.commit = lambda: seen.append((service.mount / "file").read_bytes())
    assert ours.poll(processes.TIMEOUT)
    with ThreadPoolExecutor(1) as pool:
        committed = pool.submit(lambda: on_volume(service, service.mount).sync([]))
        wait([committed], timeout=0.2)
        ours.send("go on")
    assert (processes.finish(rank), seen) == (0, [b"ab"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1], ids=["preempted", "cancelled"])
def test_modal_takes_neither_a_preemption_nor_a_cancellation_for_the_users_failure(service, offline_modal, number):
    from modal._runtime.container_io_manager import _ContainerIOManager

    with pytest.raises(restpoint.Preempted) as raised:
        location = on_volume(service, service.mount / "run")
        jobs.resume_and_train(location, 4, signals=True, each=lambda run, step: signal.raise_signal(number))
    assert (raised.value.code, restpoint.open(location).step) == (128 + number, 1)
    assert type(pickle.loads(pickle.dumps(raised.value))) is restpoint.Preempted
    outputs, passed_on = AsyncMock(), []

    async def run_input():
        try:
            async with _ContainerIOManager.handle_input_exception(AsyncMock(), outputs, 0):
                raise raised.value
        except KeyboardInterrupt:
            passed_on.append(number)

    asyncio.run(run_input())
    assert not outputs.output_items_exception.called
    assert (passed_on == [signal.SIGINT]) != outputs.output_items_cancellation.called


def test_elsewhere_a_preemption_is_no_keyboard_interrupt(tmp_path):
    with pytest.raises(restpoint.Preempted) as raised:
        jobs.resume_and_train(tmp_path, 4, signals=True, each=lambda run, step: signal.raise_signal(signal.SIGINT))
    assert not isinstance(raised.value, KeyboardInterrupt)


def test_wrong_arguments(service):
    with pytest.raises(TypeError, match=r"modal\.Volume"):
        on_volume("/training/run", service)
    with pytest.raises(ValueError, match="absolute"):
        on_volume(service, "run")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*executing locally")
def test_the_example_trains_through_a_failure_and_ships_a_pipeline(service, offline_modal, tmp_path, monkeypatch):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    spec = importlib.util.spec_from_file_location("modal_app", processes.ROOT / "examples/modal_app.py")
    example = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "modal_app", example)
    spec.loader.exec_module(example)
    for name in ("commit", "reload"):
        monkeypatch.setattr(type(example.work), name, lambda volume, name=name: getattr(service, name)())
    monkeypatch.setattr(example, "WORK", str(service.mount))

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(base := str(tmp_path / "base"))
    batches = iter(range(5))
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(example, "stripes", lambda *args, real=example.stripes: [real(*args)][next(batches) // 4])
        example.train.local("retried", base, steps=6, every=3)
    service.start_container(len(service.commits))
    for name in ("retried", "unbroken"):
        example.train.local(name, base, steps=6, every=3)
    example.ship.local("retried", base, 6)

    service.start_container(len(service.commits))
    assert cli("verify", service.mount / "pipelines/retried-6").code == 0
    shipped = DDPMPipeline.from_pretrained(service.mount / "pipelines/retried-6").unet.state_dict()
    assert jobs.same(shipped, dict(restpoint.open(service.mount / "runs/unbroken").weights()))
    assert not torch.equal(shipped["conv_in.weight"], unet.conv_in.weight)
