"""How the values of a state are bound to kinds of entry."""

import pytest
import torch

import restpoint
from restpoint._binders import bind_state
from restpoint._dist.group import ProcessGroup
from restpoint._restore.restore import restore
from restpoint._state.modules import ModuleEntry
from restpoint._state.terms import CallerTerms


def test_extra_entries_take_their_place_in_the_order_of_a_restore():
    app_state = bind_state({"count": 1}, rng=True, extra=[ModuleEntry("model", torch.nn.Linear(1, 1))])
    assert list(app_state.entries()) == ["model", "count", "restpoint.rng"]


def test_a_value_cannot_hide_an_extra_entry():
    app_state = bind_state({"model": 1}, rng=False, extra=[ModuleEntry("model", torch.nn.Linear(1, 1))])
    with pytest.raises(ValueError, match="'model' is restpoint's own"):
        app_state.entries()


def test_a_mismatch_speaks_in_the_callers_terms(tmp_path):
    saved = restpoint.save(tmp_path / "saved", {"model": torch.nn.Linear(1, 1), "count": 1})
    entries = bind_state({"model": torch.nn.Linear(1, 2), "other": 1}, rng=True).entries()
    terms = CallerTerms(target="this trainer", on_mismatch="Use another output_dir.")
    with pytest.raises(
        restpoint.MismatchError, match=r"(?s)does not fit this trainer:.*another output_dir\.$"
    ) as raised:
        restore(saved._reader, entries, ProcessGroup(), scope="everything", terms=terms)
    message = str(raised.value).replace(str(tmp_path), "")
    assert "count" in message
    assert "skip" not in message
    assert "state" not in message
