"""Finds, among the tensors in a base's files, the one that each recorded fingerprint was taken from."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from restpoint._adapters.fingerprints.match import compare_fingerprints
from restpoint._adapters.fingerprints.record import Fingerprint, stored_fingerprint
from restpoint._adapters.names import name_in_base, names_in_files
from restpoint._errors import MismatchError
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._hf.skeleton import skeleton_of
from restpoint._progress import ProgressCallback

Pairs = dict[str, tuple[Fingerprint, Fingerprint]]
"""By the name of a recorded tensor: its fingerprint, and that of its counterpart."""


def fingerprint_reader(on_progress: ProgressCallback) -> Callable[[StoredTensor], Fingerprint]:
    """Make a function that fingerprints stored tensors, and reads each only once."""

    @cache
    def read(tensor: StoredTensor) -> Fingerprint:
        fingerprint = stored_fingerprint(tensor)
        on_progress(tensor.nbytes)
        return fingerprint

    return read


def pair_with_files(
    recorded: Mapping[str, Fingerprint],
    ties: Mapping[str, str],
    tensors: Mapping[str, StoredTensor],
    read: Callable[[StoredTensor], Fingerprint],
) -> Pairs:
    """Pair tensors by name, give or take a prefix, and the rest with the nearest left-over tensor of their shape."""
    # A layer inside another of PEFT's, such as an attention's out_proj, is recorded with PEFT's `base_layer`.
    aliases = {name_in_base(name): name for name in recorded if ".base_layer." in name}
    keys = names_in_files(recorded, {**ties, **aliases}, tensors)
    pairs = {name: (recorded[name], read(tensors[key])) for name, key in keys.items()}
    left = {name: wanted for name, wanted in recorded.items() if name not in keys and not wanted.buffer}
    spare = {key: tensors[key] for key in sorted(tensors.keys() - keys.values())}
    guesses = pair_by_content(left, spare, read)
    # If renaming alone cannot explain what is left, the loader splits or joins tensors. A guess may then be wrong.
    if Counter(wanted.shape for wanted in left.values()) - Counter(tensor.shape for tensor in spare.values()):
        outcomes = compare_fingerprints(pairs | guesses)
        guesses = {name: pair for name, pair in guesses.items() if outcomes[name] != "different"}
    return pairs | guesses


def pair_by_content(
    recorded: Mapping[str, Fingerprint],
    tensors: Mapping[str, StoredTensor],
    read: Callable[[StoredTensor], Fingerprint],
) -> Pairs:
    """Pair each recorded tensor with the stored one of its shape whose samples are nearest."""
    by_shape: dict[Shape, list[StoredTensor]] = {}
    for tensor in tensors.values():
        by_shape.setdefault(tensor.shape, []).append(tensor)
    return {
        name: (wanted, min(map(read, by_shape[wanted.shape]), key=lambda found: _distance(wanted, found)))
        for name, wanted in recorded.items()
        if wanted.shape in by_shape
    }


def as_loaded(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, StoredTensor] | None:
    """Rename, split and join tensors as their library does on loading. None if it cannot say, or changes nothing."""
    try:
        skeleton = skeleton_of({key: value for key, value in config.items() if key != "quantization_config"})
        if skeleton is None:
            return None
        routes = skeleton.routes(tensors)
    except MismatchError:  # These files are not of this model, which the comparison by name then shows.
        return None
    if not routes.converted and all(old == new for old, new in routes.renamed.items()):
        return None
    return {new: tensors[old] for old, new in routes.renamed.items()} | routes.converted


def _distance(a: Fingerprint, b: Fingerprint) -> float:
    if len(a.samples) != len(b.samples):
        return float("inf")
    return sum(abs(x - y) for x, y in zip(a.values.tolist(), b.values.tolist(), strict=True) if x != y)
