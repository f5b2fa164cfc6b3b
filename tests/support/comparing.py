"""Compare values, weights and whole checkpoints bit for bit."""

import copy

import numpy as np
import torch

import restpoint


def stored_state(location):
    """Read all that a checkpoint holds, in a form that compares bit for bit."""
    reader = restpoint.open(location)._reader
    return {
        (rank, name): (repr(entry.value()), {key: t.read_bits().tobytes() for key, t in entry.tensors.items()})
        for rank in range(reader.summary.ranks)
        for name, entry in reader.entries_of_rank(rank).items()
    }


def same(a, b):
    """Equal in type, and bit for bit."""
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and bytes_of(a) == bytes_of(b)
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b if isinstance(a, set | frozenset) else repr(a) == repr(b)


def bytes_of(tensor):
    tensor = tensor.detach().cpu()
    dense = (tensor.to_dense() if tensor.is_sparse else tensor).resolve_conj().resolve_neg()
    flat = dense.clone(memory_format=torch.contiguous_format).reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes()


def copy_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_same_weights(found, wanted):
    found, wanted = (each if isinstance(each, dict) else each.state_dict() for each in (found, wanted))
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


def differing(one, other):
    """The names whose tensors are not bit for bit the same."""
    assert one.keys() == other.keys()
    return [name for name in one if not torch.equal(one[name], other[name])]


def assert_holds(entry, expected, but=()):
    """The stored entry has exactly these tensors, bit for bit."""
    assert entry.tensors.keys() == expected.keys() - set(but)
    for name, stored in entry.tensors.items():
        tensor = expected[name].detach().resolve_conj().contiguous()
        assert (f"torch.{stored.dtype.name}", stored.shape) == (str(tensor.dtype), tensor.shape), name
        assert np.asarray(stored.read_bits()).tobytes() == tensor.reshape(-1).view(torch.uint8).numpy().tobytes(), name


def copy_of_state(state):
    with torch.no_grad():
        return copy.deepcopy({name: part.state_dict() for name, part in state.items()})


def assert_same_state(state, expected):
    for name, saved in expected.items():
        live = state[name].state_dict()
        if "param_groups" in saved:
            assert [group["lr"] for group in live["param_groups"]] == [group["lr"] for group in saved["param_groups"]]
            live, saved = live["state"], saved["state"]
        if "last_epoch" in saved:
            assert (live["last_epoch"], live["_last_lr"]) == (saved["last_epoch"], saved["_last_lr"])
        else:
            torch.testing.assert_close(live, saved, rtol=0, atol=0)
