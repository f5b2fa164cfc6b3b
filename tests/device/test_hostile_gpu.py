"""The CUDA path, on a stand-in whose copies land late and out of order, and which holds it to CUDA's rules."""

import threading
from contextlib import suppress

import pytest
import torch

import restpoint
from restpoint._format.blobs import BLOCK
from restpoint._save import copier, pieces, single, snapshot, staging
from restpoint._stores import LocalStore
from support.comparing import copy_of, same
from support.hostile_gpu import HostileGpus
from support.runs import names
from support.training import quiet_run

FLOATS = BLOCK // 4


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(single, "_CHECKED", set())
    gpus = HostileGpus(monkeypatch)
    yield gpus
    assert gpus.violations == []
    assert gpus.pinned == {}


def two_gpu_state(blocks=3):
    """Parameters on both GPUs, one of them transposed, with buffers on a GPU and on the host."""
    model = torch.nn.ParameterDict(
        {
            "large": torch.rand(blocks * FLOATS + 5),
            "turned": torch.rand(7, 9).T,
            "other": torch.rand(FLOATS // 2 + 3, dtype=torch.float64),
        }
    )
    model.register_buffer("mean", torch.rand(5))
    model.register_buffer("counts", torch.arange(BLOCK // 4))
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}


def train(gpus, run, state, steps):
    """Each step's update is still queued on the GPU when the save starts. Returns the weights after each."""
    model, expected = state["model"], []
    weights = copy_of(model)
    for _ in run.steps(steps):
        state["optimizer"].step()
        gpus.launch(lambda: [model[name].data.add_(1) for name in ("large", "other")])
        weights = weights | {name: weights[name] + 1 for name in ("large", "other")}
        expected.append(weights)
    return expected


def saved(location):
    assert all(checkpoint.verify() for checkpoint in restpoint.checkpoints(location))
    return [sorted(checkpoint.weights().items()) for checkpoint in restpoint.checkpoints(location)]


def trains_and_saves_right(gpus, location, state=None, steps=3, **options):
    state = state or two_gpu_state()
    with quiet_run(location, state, every=1, **options) as run:
        expected = train(gpus, run, state, steps)
    return same(saved(location), [sorted(weights.items()) for weights in expected])


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"snapshot_memory": 1}, {"snapshot_memory": "17MB"}], ids=str
)
def test_every_save_has_the_values_of_its_step(tmp_path, gpus, said, options):
    assert trains_and_saves_right(gpus, tmp_path, **options)
    assert "fast copy" not in said()
    assert sum(gpus.copies) > 3 * 4 * BLOCK
    assert bool(gpus.count("copy", off_thread=True)) == ("overlap" in options)
    assert bool(gpus.count("wait for event", off_thread=True)) == ("overlap" in options)


def test_copies_and_pins_go_in_large_pieces_and_only_the_first_save_is_compared(tmp_path, gpus):
    with quiet_run(tmp_path, {"t": torch.zeros(20 * FLOATS)}) as run:
        run.save()
        assert gpus.count("blocking copy") == 2
        run.save()
        assert gpus.count("blocking copy") == 2
    assert len(gpus.copies) == 4
    assert max(gpus.copies) > 15 * BLOCK
    assert gpus.count("pin") == 2


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"snapshot_memory": 1}], ids=str)
@pytest.mark.parametrize("fault", ["events_come_early", "ignores_order", "flips_a_bit", "has_no_events"])
def test_a_wrong_fast_copy_is_found_at_the_first_save_and_never_used(tmp_path, gpus, said, fault, options):
    setattr(gpus, fault, True)
    assert trains_and_saves_right(gpus, tmp_path, two_gpu_state(1), steps=2, **options)
    assert said().count("The fast copy from cuda:") == 1
    assert ("not supported" if fault == "has_no_events" else "other bytes than a plain copy for model.") in said()
    copies = len(gpus.copies)
    restpoint.save(tmp_path / "later", two_gpu_state(1))
    assert len(gpus.copies) == copies


@pytest.mark.parametrize("fault", ["events_come_early", "ignores_order", "flips_a_bit"])
def test_without_that_check_each_fault_would_reach_the_checkpoint(tmp_path, gpus, fault):
    state = two_gpu_state(1)
    with quiet_run(tmp_path, state, every=1, snapshot_memory=1) as run:
        run._checkpointer._saver._copies.checked.update(gpus.devices.values())
        setattr(gpus, fault, True)
        expected = train(gpus, run, state, 1)
    with suppress(restpoint.DamagedError):  # A late copy may land between the hashing and the write.
        assert not same(saved(tmp_path), [sorted(expected[0].items())])


@pytest.mark.parametrize("extents", [0, 1])
def test_what_cannot_be_pinned_is_copied_by_blocking_calls(tmp_path, gpus, said, monkeypatch, extents):
    for module in (staging, pieces, snapshot, copier):
        monkeypatch.setattr(module, "EXTENT_BLOCKS", 2)
    gpus.pin_limit = extents * 2 * BLOCK
    assert trains_and_saves_right(gpus, tmp_path, overlap=True)
    assert said().count("Could not pin the staging buffer for cuda:") == 1
    assert "fast copy" not in said()
    assert bool(gpus.copies) == bool(extents)


def test_a_state_that_grows_is_pinned_again(tmp_path, gpus):
    state = {"rows": [torch.rand(9)]}
    with quiet_run(tmp_path, state, every=1) as run:
        for _ in run.steps(3):
            state["rows"].append(torch.rand(FLOATS))
    restpoint.open(tmp_path).restore(back := {"rows": []})
    assert same(back, state)
    assert sum(gpus.copies) > 6 * BLOCK


def test_a_save_outside_a_run_pins_and_is_checked_once_in_a_process(tmp_path, gpus):
    for name in ("first", "second"):
        restpoint.save(tmp_path / name, {"t": torch.rand(99)})
    assert (len(gpus.copies), gpus.count("blocking copy")) == (2, 1)


def test_lightning_pins(tmp_path, gpus):
    pytest.importorskip("lightning")
    from restpoint.integrations.lightning import CheckpointIO

    plugin, weights = CheckpointIO(), {"weight": torch.rand(99)}
    plugin.save_checkpoint({"state_dict": weights, "global_step": 1}, tmp_path / "a.ckpt")
    plugin.teardown()
    assert gpus.copies == [4 * 99]
    assert same(dict(plugin.load_checkpoint(tmp_path / "a.ckpt")["state_dict"]), weights)


def test_the_buffer_is_pinned_between_steps_and_never_during_a_capture(tmp_path, gpus):
    with quiet_run(tmp_path, two_gpu_state()) as run:
        with gpus.capture():
            run._checkpointer._saver._staging.wait_until_warm()
            run.advance()
        assert not gpus.pinned
        run.advance()
        pins = gpus.count("pin")
        run.save()
        assert gpus.count("pin") == pins > 0


@pytest.mark.parametrize("can_relax", [True, False])
def test_a_graph_may_be_captured_while_a_save_goes_on(tmp_path, monkeypatch, can_relax):
    gpus, state, capturing = HostileGpus(monkeypatch, can_relax=can_relax), two_gpu_state(), threading.Event()
    gpus.before_copy = lambda: threading.current_thread() is threading.main_thread() or capturing.wait(60)
    with quiet_run(tmp_path, state, overlap=True) as run:
        run.save()
        run.advance()
        run.save()
        with gpus.capture():
            capturing.set()
            run.wait()
    assert gpus.violations == []
    assert bool(gpus.count("copy", off_thread=True)) == can_relax
    assert same(saved(tmp_path), [sorted(copy_of(state["model"]).items())] * 2)


@pytest.mark.parametrize("cause", ["the disk", "an interrupt"])
def test_an_abandoned_save_leaves_no_copy_on_its_way(tmp_path, gpus, monkeypatch, cause):
    def fail(*args, **options):
        raise restpoint.StorageError("The disk is full.")

    def interrupt():
        if any(map(any, (stream.queue for stream in gpus.streams))):
            raise KeyboardInterrupt

    with pytest.raises((restpoint.StorageError, KeyboardInterrupt)):  # noqa: SIM117
        with quiet_run(tmp_path, two_gpu_state(), snapshot_memory=1) as run:
            run.save()
            run.wait()
            if cause == "the disk":
                monkeypatch.setattr(LocalStore, "write_staged", fail)
            else:
                gpus.before_copy = interrupt
            run.save()
    assert not any(any(stream.queue) for stream in gpus.streams)
    assert names(tmp_path) == ["checkpoint-0"]


def test_a_buffer_for_a_restore_does_without_pinning_where_that_fails(gpus, monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch, "empty", refuse)
    buffer = gpus.devices[torch.float32].host_buffer(99)
    assert (len(buffer), buffer.readonly) == (99, False)
