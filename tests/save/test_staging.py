"""The checkpoint has the values from the moment of the save, however it is copied."""

import threading

import pytest
import torch
from safetensors.torch import load_file

import restpoint
from restpoint._device import devices_of
from restpoint._save import snapshot, staging
from restpoint._save.copier import Copier
from restpoint._save.overlap import OverlapGuard
from restpoint._save.saver import Saver
from restpoint._save.speeds import SAMPLE_KEY, measure_speeds
from restpoint._stores import LocalStore
from support.comparing import copy_of, same, stored_state
from support.runs import names, steps
from support.training import tiny_state, train, train_step

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gate_on(monkeypatch, owner, name, only=lambda *args, **options: True):
    """Hold calls until the event that is returned is set."""
    gate, real = threading.Event(), getattr(owner, name)

    def held(*args, **options):
        assert not only(*args, **options) or gate.wait(60)
        return real(*args, **options)

    monkeypatch.setattr(owner, name, held)
    return gate


def slow_copy(monkeypatch):
    return gate_on(monkeypatch, Copier, "copy", lambda *_, **__: threading.current_thread().name == "restpoint")


def test_training_may_change_anything_while_the_writer_is_at_work(tmp_path, monkeypatch):
    train(tmp_path / "plain", 1, tiny_state() | {"history": [1]})
    gate = gate_on(monkeypatch, LocalStore, "write")
    state = tiny_state() | {"history": [1]}
    with restpoint.Run(tmp_path / "run", state) as run:
        train_step(state)
        run.advance()
        run.save()
        train_step(state)
        state["history"].append(2)
        gate.set()
    assert stored_state(tmp_path / "run") == stored_state(tmp_path / "plain")


def amp_run(location, device, fused, **options):
    model = tiny_state(width=70_000)["model"].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler, ema = torch.amp.GradScaler(device, init_scale=4.0), torch.optim.swa_utils.AveragedModel(model)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "ema": ema}
    with restpoint.Run(location, state, every=1, progress=False, **options) as run:
        for step in run.steps(4):
            optimizer.zero_grad()
            loss = model(torch.randn(6, 4, device=device)).square().mean()
            scaler.scale(loss * (torch.inf if step == 3 else 1)).backward()  # The scaler skips step 3.
            ema.update_parameters(model)
            scaler.step(optimizer)
            scaler.update()
    return [stored_state(checkpoint) for checkpoint in restpoint.checkpoints(location)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [False, True])
def test_overlap_saves_the_same_even_if_the_copy_starts_only_once_training_waits(tmp_path, monkeypatch, device, fused):
    expected = amp_run(tmp_path / "plain", device, fused)
    gate, held_by = slow_copy(monkeypatch), []

    def open_gate_in(owner, name):
        real = getattr(owner, name)

        def call(self):
            held_by.append(owner)
            gate.set()
            real(self)
            gate.clear()

        monkeypatch.setattr(owner, name, call)

    open_gate_in(OverlapGuard, "release")
    open_gate_in(Saver, "wait")
    assert amp_run(tmp_path / "overlap", device, fused, overlap=True) == expected
    assert len(expected) == 4
    assert held_by.count(OverlapGuard) >= 2


def test_an_early_change_is_named_and_that_save_is_not_committed(tmp_path, monkeypatch):
    gate, state = slow_copy(monkeypatch), tiny_state()
    with pytest.raises(restpoint.CheckpointError, match=r"model\.3\.weight changed"):  # noqa: SIM117
        with restpoint.Run(tmp_path, state, overlap=True, every=1) as run:
            run.advance()
            with torch.no_grad():
                state["model"][3].weight.clamp_(-0.01, 0.01)
            gate.set()
    assert names(tmp_path) == []


def test_after_the_optimizer_has_waited_anything_may_change(tmp_path, monkeypatch):
    gate, state = gate_on(monkeypatch, LocalStore, "write"), tiny_state()
    with restpoint.Run(tmp_path, state, overlap=True, every=1) as run:
        before = copy_of(state["model"])
        run.advance()
        train_step(state)
        torch.nn.init.zeros_(state["model"][3].weight)
        gate.set()
    assert same(dict(restpoint.open(tmp_path).weights()), before)


def test_any_optimizer_waits_for_the_copy(tmp_path, monkeypatch):
    gate, state, release = slow_copy(monkeypatch), tiny_state(), OverlapGuard.release
    monkeypatch.setattr(OverlapGuard, "release", lambda guard: (gate.set(), release(guard))[1])
    with restpoint.Run(tmp_path, state, overlap=True) as run:
        before = copy_of(state["model"])
        run.save()
        train_step({**state, "optimizer": torch.optim.AdamW(state["model"].parameters(), fused=True)})
        assert gate.is_set()
    assert same(dict(restpoint.open(tmp_path).weights()), before)


def test_an_embedding_that_renorms_in_its_forward_pass_is_copied_at_once(tmp_path, monkeypatch):
    gate, model = (
        slow_copy(monkeypatch),
        torch.nn.Sequential(torch.nn.Embedding(3, 9, max_norm=0.1), torch.nn.Linear(9, 1)),
    )
    with restpoint.Run(
        tmp_path, {"model": model, "optimizer": torch.optim.SGD(model.parameters())}, overlap=True
    ) as run:
        before = copy_of(model)
        run.save()
        model(torch.arange(3))
        gate.set()
    assert same(dict(restpoint.open(tmp_path).weights()), before)


@pytest.mark.parametrize(
    ("frozen", "kind"), [(True, torch.optim.SGD), (True, torch.optim.Adam), (False, torch.optim.Adam)]
)
def test_a_parameter_that_its_optimizer_does_not_train_is_copied_at_once(tmp_path, monkeypatch, frozen, kind):
    student, teacher = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3).requires_grad_(not frozen)
    gate, model = slow_copy(monkeypatch), torch.nn.ModuleList([student, teacher])
    optimizer = kind(model.parameters())
    student(torch.ones(3)).sum().backward()
    optimizer.step()
    with restpoint.Run(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True) as run:
        before = copy_of(model)
        run.save()
        teacher.weight.data.lerp_(student.weight.data, 0.5)
        gate.set()
    assert same(dict(restpoint.open(tmp_path).weights()), before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("memory", "overlap"), [(1, False), ("21MB", True)])
def test_a_state_past_the_budget_streams(tmp_path, said, device, memory, overlap):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3000), torch.nn.Linear(3000, 3000)).to(device)
    model[1].weight.data = model[1].weight.data.T
    state = {"model": model, "optimizer": torch.optim.Adagrad(model.parameters())}
    with restpoint.Run(tmp_path, state, every=1, snapshot_memory=memory, overlap=overlap) as run:
        list(run.steps(2))
        assert run._checkpointer._saver._staging._slots <= 5
    assert same(dict(restpoint.open(tmp_path).weights()), {k: v.cpu() for k, v in model.state_dict().items()})
    assert restpoint.open(tmp_path).verify()
    assert said().count("streams through") == 1


def test_a_failure_while_streaming_does_not_hang(tmp_path, monkeypatch):
    def full(self, key, size, pieces, **options):
        next(iter(pieces))
        raise restpoint.StorageError("The disk is full.")

    monkeypatch.setattr(LocalStore, "write_staged", full)
    with (
        pytest.raises(restpoint.StorageError, match="full"),
        restpoint.Run(tmp_path, {"t": torch.ones(9 << 20)}, snapshot_memory=1) as run,
    ):
        run.save()
    assert names(tmp_path) == []


def test_the_default_budget_respects_a_jobs_limit(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable: 1000000 kB",
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": "5000",
        "sys/fs/cgroup/job/memory.current": "3000",
        "sys/fs/cgroup/job/memory.stat": "inactive_file 500",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert staging.available_memory(tmp_path) == 2500
    (tmp_path / "proc/self/cgroup").write_text("0::/")
    assert staging.available_memory(tmp_path) == 1_024_000_000


def test_local_ranks_share_half_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(staging, "available_memory", lambda: 80 * staging.BLOCK)
    assert staging.StagingBuffer(None, local_ranks=4).grant(1000) == 10


def test_saves_that_come_too_fast_are_said_once_with_an_interval(tmp_path, monkeypatch, said):
    monkeypatch.setattr("restpoint._run.schedule._NOTICEABLE", 0)
    train(tmp_path, 5, every=1)
    assert said().count("Saves come faster") == 1
    assert "every=" in said()
    assert steps(tmp_path) == [1, 2, 3, 4, 5]
    assert "5 checkpoints took" in said()
    assert "% of its time" in said()


@pytest.mark.gpu
def test_a_gpu_run_resumes_exactly_and_uses_little_device_memory(tmp_path):
    def go(location, total):
        model = tiny_state(width=2_000_000)["model"].cuda()
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        with restpoint.Run(location, state) as run:
            for _ in run.steps(total):
                model(torch.randn(6, 4, device="cuda")).square().mean().backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 32 << 20
        return stored_state(location)

    go(tmp_path / "broken", 2)
    assert go(tmp_path / "broken", 4) == go(tmp_path / "unbroken", 4)


def test_the_code_after_the_loop_may_change_the_weights(tmp_path, monkeypatch):
    gate, state = gate_on(monkeypatch, LocalStore, "write"), tiny_state()
    with restpoint.Run(tmp_path, state, overlap=True) as run:
        list(run.steps(1))
        before = copy_of(state["model"])
        torch.nn.init.zeros_(state["model"][3].weight)
        gate.set()
    assert same(dict(restpoint.open(tmp_path).weights()), before)


@pytest.mark.parametrize("device", DEVICES)
def test_what_is_put_in_a_tensors_place_after_an_overlapped_save_does_not_reach_it(tmp_path, monkeypatch, device):
    def run_to_the_save(location, after, **options):
        model = torch.nn.ParameterList([torch.ones(3, 3, dtype=torch.cfloat).add_(1j).conj(), torch.ones(9)]).to(device)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        model[1].sum().backward()
        optimizer.step()
        optimizer.state[model[0]] = {"momentum_buffer": model[0].detach().clone().conj()}
        with restpoint.Run(location, {"model": model, "optimizer": optimizer}, **options) as run:
            run.save()  # On a GPU, the first is not overlapped.
            gate.set()
            run.wait()
            gate.clear()
            run.save()
            after(model, optimizer)
            gate.set()
        return stored_state(location)

    def change_all_but_the_values(model, optimizer):
        model[1].data = torch.zeros(2, device=device)
        optimizer.state[model[1]]["momentum_buffer"].data = torch.zeros(2, device=device)
        optimizer.param_groups[0]["lr"] = 7
        optimizer.state.clear()
        model.register_buffer("later", torch.ones(1))

    gate = slow_copy(monkeypatch)
    expected = run_to_the_save(tmp_path / "plain", lambda *_: None)
    assert run_to_the_save(tmp_path / "overlap", change_all_but_the_values, overlap=True) == expected


def test_blocks_are_hashed_on_several_threads_at_once(tmp_path, monkeypatch):
    together, checksum = threading.Barrier(3), snapshot.checksum
    monkeypatch.setattr("restpoint._save.saver.cores_per_rank", lambda ranks: 3)
    monkeypatch.setattr(snapshot, "checksum", lambda data: (together.wait(60), checksum(data))[1])
    restpoint.save(tmp_path, {"t": torch.arange(staging.BLOCK // 2 + 1, dtype=torch.float32)})
    assert restpoint.open(tmp_path).verify()


@pytest.mark.parametrize("device", DEVICES)
def test_the_stages_are_timed_on_a_file_that_is_whole(tmp_path, device):
    (where,) = devices_of([torch.ones(1, device=device)])
    speeds = measure_speeds(where, LocalStore(str(tmp_path)), 1 << 20)
    assert min(speeds) > 0
    assert [tensor.nbytes for tensor in load_file(tmp_path / SAMPLE_KEY).values()] == [1 << 20]
