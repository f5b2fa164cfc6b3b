"""`Run.log`: the metrics file and trackers."""

import math

import pytest
import torch

import restpoint
from restpoint import Run
from restpoint._native import metrics
from restpoint._stores import LocalStore
from support.runs import metric_rows, steps
from support.training import train


def test_trackers_get_every_step_and_the_file_is_strict_json(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    class Recorder(list):
        def log(self, values, step):
            self.append((step, values))

    recorder = Recorder()
    with SummaryWriter(tmp_path / "tb") as writer, Run(tmp_path, {}, trackers=[writer, recorder]) as run:
        for step in run.steps(3):
            run.log(loss=torch.tensor(step / 2 if step < 3 else math.inf))
    assert recorder == [(1, {"loss": 0.5}), (2, {"loss": 1.0}), (3, {"loss": math.inf})]
    events = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 1.0), (3, math.inf)]
    assert metric_rows(tmp_path)[2] == {"step": 3, "loss": "Infinity"}
    assert restpoint.open(tmp_path).metrics["loss"] == math.inf


def test_a_logged_tensor_is_not_read_at_every_step_and_keeps_its_value(tmp_path, monkeypatch):
    reads = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__float__", "cpu", "numpy"):
                reads.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})

    monkeypatch.setattr("restpoint._run.metrics._PAUSE", 1e6)
    total = torch.zeros(1).as_subclass(Watched)
    with Run(tmp_path, {}) as run:
        for _ in run.steps(100):
            run.log(total=total.add_(1))
    assert len(reads) == 2
    assert [row["total"] for row in metric_rows(tmp_path)] == list(range(1, 101))


@pytest.mark.parametrize("value", ["text", torch.ones(2), None])
def test_a_metric_must_be_one_number(tmp_path, value):
    with Run(tmp_path, {}) as run, pytest.raises((TypeError, ValueError), match="'loss'"):
        run.log(loss=value)


def test_metrics_need_no_append_and_a_torn_line_is_set_aside(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "appendable", False)
    monkeypatch.setattr(metrics, "_SMALL", 50)
    seen = []
    train(tmp_path, 20, every=1, on_commit=lambda c: seen.append(len(metrics.read_metrics(LocalStore(str(tmp_path))))))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step":21,"lo')
    train(tmp_path, 22)
    assert seen == list(range(1, 21))
    assert [row["step"] for row in metric_rows(tmp_path)] == list(range(1, 23))
    assert not list(tmp_path.glob(".restpoint/metrics-*"))


def test_on_commit_can_score_its_checkpoint(tmp_path):
    def score(checkpoint):
        run.log(error=abs(checkpoint.step - 2))

    with Run(tmp_path, {}, every=1, keep=restpoint.Keep(lowest={"error": 1}), on_commit=score) as run:
        list(run.steps(4))
        run.save()
    assert steps(tmp_path) == [2, 4]
    assert restpoint.open(tmp_path)._reader.summary.finished
