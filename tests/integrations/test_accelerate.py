import subprocess
import sys
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import restpoint
from support import processes
from support.comparing import differing
from support.datasets import Noisy, indices
from support.servers import free_port


@pytest.fixture(scope="module")
def script():
    from accelerate.state import AcceleratorState

    from support.scripts import with_accelerate

    yield with_accelerate
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 2, "scaled": True},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
        {"stream": True},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_prepared_objects_resume_exactly(script, options, tmp_path):
    unbroken = script.train_epochs(tmp_path / "unbroken", **options)
    for seed, step in enumerate([1, 3, 5]):  # Step 3 ends an epoch.
        assert script.train_epochs(tmp_path / "broken", seed=seed, stop_at=step, **options) is None
    assert not differing(unbroken, script.train_epochs(tmp_path / "broken", seed=9, **options))
    assert restpoint.open(tmp_path / "broken").step == 9
    assert "0.weight" in restpoint.open(tmp_path / "broken").weights()


def test_a_prepared_loader_and_its_resumable_are_one(script):
    accelerator = script.fresh_accelerator()
    loader = accelerator.prepare(DataLoader(Noisy(), batch_size=8))
    data = restpoint.resumable(loader)
    assert restpoint.resumable(loader) is data
    assert isinstance(loader, DataLoader)
    assert len(loader) == len(data) == 3
    ends = [
        (indices([next(iter(source))])[0], accelerator.gradient_state.end_of_dataloader)
        for source in (loader, data, loader)
    ]
    assert ends == [(0, False), (8, False), (16, True)]
    loader.set_epoch(4)
    assert data.epoch == loader.iteration == 4
    assert not accelerator.gradient_state.in_dataloader


def test_saving_a_prepared_loader_draws_no_random_number(script, tmp_path):
    loader = script.fresh_accelerator().prepare(DataLoader(Noisy(), shuffle=True))
    model = torch.nn.Linear(1, 1)
    before = torch.get_rng_state()
    restpoint.save(tmp_path / "saved", {"model": model, "data": loader})
    assert torch.equal(before, torch.get_rng_state())


def test_a_loader_that_already_skips_is_refused(script):
    accelerator = script.fresh_accelerator()
    with pytest.raises(TypeError, match="skip_first_batches"):
        restpoint.resumable(accelerator.skip_first_batches(accelerator.prepare(DataLoader(Noisy())), 2))


@pytest.mark.parametrize("options", [{}, {"use_seedable_sampler": True}, {"split_batches": True}], ids=str)
def test_the_epoch_goes_on_with_other_numbers_of_processes(script, options):
    from accelerate.data_loader import prepare_data_loader

    script.fresh_accelerator()
    seen, state = [], None
    for count, steps in ((2, 1), (3, 1), (1, 2), (2, None)):
        shares = []
        for index in range(count):
            torch.manual_seed(len(seen))
            loader = DataLoader(Noisy(90), batch_size=6, shuffle=True)
            data = restpoint.resumable(prepare_data_loader(loader, None, count, index, **options))
            if state is not None:
                data.load_state_dict(state)
            shares.append((indices(islice(data, steps)), data.state_dict()))
        seen, state = seen + [sample for share, _ in shares for sample in share], shares[0][1]
    assert sorted(seen) == list(range(90))


@pytest.mark.slow
def test_two_launched_processes_are_killed_and_resume_exactly(tmp_path):
    def launch(phase):
        # Only --multi_gpu starts several processes without MPI. The script asks for the CPU.
        command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
        command += ["-m", "support.scripts.with_accelerate", str(tmp_path), phase]
        return subprocess.run(command, capture_output=True, text=True, timeout=processes.TIMEOUT)

    killed = launch("first")
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert restpoint.open(tmp_path / "dealt-broken").step == 4
    resumed = launch("second")
    assert resumed.returncode == 0, resumed.stderr
    for name in ("dealt", "dispatched"):
        unbroken, broken = (restpoint.open(tmp_path / f"{name}-{kind}") for kind in ("unbroken", "broken"))
        assert unbroken.step == broken.step
        assert not differing(unbroken.weights(), broken.weights())
