import json
from pathlib import Path

import torch

import restpoint
from restpoint._api import reader_of
from restpoint._binders import bind_state
from restpoint._dist.group import ProcessGroup
from restpoint._restore.restore import restore


def built(rate):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias], "lr": torch.tensor(0.5)}], rate)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 7)}


def test_settings_are_flat_plain_and_survive_json():
    arguments = {"out": Path("runs"), "best": float("inf"), "tags": {"b", "a"}, "deep": [{"n": 1}], "w": torch.ones(2)}
    state = built(0.25) | {"args": arguments, "epoch": 3, "history": list(range(5000))}
    entries = bind_state(state, rng=True).entries()
    found = {path: value for entry in entries.values() for path, value in entry.settings().items()}
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert {path: value for path, value in found.items() if not path.startswith(("optimizer", "scheduler"))} == {
        "args.out": "runs",
        "args.best": "inf",
        "args.tags": ["a", "b"],
        "args.deep.0.n": 1,
        "epoch": 3,
    }
    assert [found[f"optimizer.param_groups.{number}.lr"] for number in (0, 1)] == [0.25, 0.5]
    assert (found["optimizer.param_groups.0.betas"], found["scheduler.step_size"]) == ([0.9, 0.999], 7)


def test_a_caller_with_a_record_of_its_own_gets_no_guessed_overrides(tmp_path, said):
    reader = reader_of(restpoint.save(tmp_path / "saved", built(0.25)))
    for guess in (False, True):
        entries = bind_state(built(0.125), rng=False).entries()
        restore(reader, entries, ProcessGroup(), scope="given", guess_overrides=guess)
        assert ("overrode" in said()) == guess
