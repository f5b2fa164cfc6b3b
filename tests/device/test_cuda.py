"""What the stand-in assumes of CUDA, on a real GPU."""

import logging
import subprocess
import sys
import threading

import pytest
import torch

import restpoint
from restpoint._device import PinError, current_accelerator
from restpoint._save.copier import Copier
from support.comparing import copy_of, same
from support.training import quiet_run

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_fallback(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


def new_state():
    model = torch.nn.Linear(6000, 6000).cuda()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}


def on_host(model):
    return {name: tensor.cpu() for name, tensor in copy_of(model).items()}


@pytest.mark.parametrize("options", [{}, {"overlap": True}], ids=str)
def test_a_save_waits_for_the_kernels_before_it_and_for_none_after(tmp_path, options):
    state = new_state()
    with quiet_run(tmp_path, state, **options) as run, torch.cuda.stream(torch.cuda.Stream()):
        for step in (1, 2, 3):
            torch.cuda._sleep(500_000_000)
            torch.nn.init.constant_(state["model"].weight, step)
            run.advance()
            run.save()
            state["optimizer"].step()
            torch.nn.init.zeros_(state["model"].weight)
    assert [saved.weights()["weight"].unique().tolist() for saved in restpoint.checkpoints(tmp_path)] == [[1], [2], [3]]


def test_a_graph_is_captured_while_an_overlapped_save_copies(tmp_path, monkeypatch):
    state, capturing, copy = new_state(), threading.Event(), Copier.copy
    in_background = []

    def held(self, *args, **options):
        if threading.current_thread() is not threading.main_thread():
            in_background.append(capturing.wait(60))
        copy(self, *args, **options)

    monkeypatch.setattr(Copier, "copy", held)
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda").add_(0)
    with quiet_run(tmp_path, state, overlap=True) as run:
        run.save()
        run.advance()
        run.save()
        with torch.cuda.graph(graph):
            counter.add_(1)
            capturing.set()
            run.wait()
    graph.replay()
    assert (counter.item(), in_background) == (1, [True])
    assert same(dict(restpoint.open(tmp_path).weights()), on_host(state["model"]))


def test_a_failed_pin_leaves_no_error_for_the_next_kernel():
    torch.ones(1, device="cuda")
    with pytest.raises(PinError):
        current_accelerator().pin(4096, 4096)
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_a_loader_works_when_cuda_is_the_default_device():
    with torch.device("cuda"):
        loader = torch.utils.data.DataLoader(range(8), 2, shuffle=True, generator=torch.Generator("cuda"))
        assert sorted(torch.cat(list(restpoint.resumable(loader))).tolist()) == list(range(8))


ON_THE_SECOND_GPU = """
import sys, torch, restpoint
torch.cuda.set_device(1)
model = torch.nn.Linear(3000, 3000, device="cuda")
state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
for total in (3, 5):
    with restpoint.Run(sys.argv[1], state, every=1, overlap=True) as run:
        list(run.steps(total))
sys.exit(torch._C._cuda_hasPrimaryContext(0))
"""


def test_a_run_on_the_second_gpu_opens_no_context_on_the_first(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert subprocess.run([sys.executable, "-c", ON_THE_SECOND_GPU, tmp_path]).returncode == 0
