"""Records and checks a base: its name, its revision, and a fingerprint of each tensor that training left alone.

The record lies in `AdapterDetails.base`. Content decides whether a base is the right one: the same
weights under another name or path are accepted. The name decides only where no content can be compared.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from restpoint._adapters.details import details_of
from restpoint._adapters.fingerprints.files import (
    Pairs,
    as_loaded,
    fingerprint_reader,
    pair_by_content,
    pair_with_files,
)
from restpoint._adapters.fingerprints.match import Agreement, compare_fingerprints, is_quantised
from restpoint._adapters.fingerprints.record import Fingerprint, FingerprintRow
from restpoint._adapters.fingerprints.shifted import computed_alike, shifted_weights
from restpoint._errors import DamagedError
from restpoint._format.integrity import Check
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._progress import ProgressCallback, no_progress


class BaseRecord(msgspec.Struct):
    """A base as the manifest and a head file hold it. Another tool's head gives only a name."""

    name: str | None = None
    revision: str | None = None
    quantised: bool = False
    tensors: dict[str, FingerprintRow] | None = None
    ties: dict[str, str] = {}


@dataclass
class Base:
    """The frozen model that an adapter or a head was trained on."""

    name: str | None = None
    """A Hub id or a path, as the model gave it. Nothing needs it in order to load."""
    revision: str | None = None
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """By the names that the base has without any adapter."""
    ties: dict[str, str] = field(default_factory=dict)
    """Further names of tensors in `fingerprints`."""
    quantised: bool = False
    fingerprinted: bool = False
    """Whether `fingerprints` came from a record that lists every frozen tensor, even if there were none."""
    shifted: dict[str, str] = field(default_factory=dict)
    """The weights that the adapter changed as it was made, each with the setting that did so."""
    renumbered: bool = False
    """Whether the adapter repeated layers, so that a tensor's name in the base's files may be another."""
    model_class: str | None = None
    config: dict[str, Any] | None = None
    """The config that it had in training."""

    def __str__(self) -> str:
        return f"{self.name or 'an unnamed base'}{f'@{self.revision[:12]}' if self.revision else ''}"

    def to_json(self) -> dict[str, Any]:
        """Return the record for the manifest."""
        rows = {name: self.fingerprints[name].to_row() for name in sorted(self.fingerprints)}
        record = BaseRecord(self.name, self.revision, self.quantised, rows, dict(sorted(self.ties.items())))
        return msgspec.structs.asdict(record)


def recorded_base(entry: StoredEntry) -> Base | None:
    """Return the base that an entry names. Another tool's entry gives a name at the most, and no fingerprints."""
    details = details_of(entry)
    if details.base is not None:
        try:
            record = msgspec.convert(details.base, BaseRecord)
            fingerprints = {name: Fingerprint.from_row(row) for name, row in (record.tensors or {}).items()}
        except (msgspec.ValidationError, ValueError) as error:
            raise DamagedError(f"The record of the base of {entry.name} is not valid ({error}).") from None
        return Base(
            record.name,
            record.revision,
            fingerprints,
            record.ties,
            record.quantised,
            fingerprinted=record.tensors is not None,
            shifted=shifted_weights(entry, details, fingerprints),
            renumbered=bool((details.config or {}).get("layer_replication")),
            model_class=details.model_class,
            config=details.model_config,
        )
    config = details.config or {}
    if isinstance(name := config.get("base_model_name_or_path"), str) and name:
        revision = config.get("revision")
        return Base(name, revision if isinstance(revision, str) else None)
    return None


def check_base(expected: Base, found: Base) -> Check:
    """Check that a live base is the recorded one. Tensors are paired by name."""
    fingerprints = found.fingerprints | {
        alias: found.fingerprints[name] for alias, name in found.ties.items() if name in found.fingerprints
    }
    pairs = {name: (old, fingerprints[name]) for name, old in expected.fingerprints.items() if name in fingerprints}
    return _verdict(expected, found, pairs, live=True)


def check_stored_base(
    expected: Base,
    tensors: Mapping[str, StoredTensor],
    *,
    config: Mapping[str, Any] | None = None,
    name: str | None = None,
    revision: str | None = None,
    on_progress: ProgressCallback = no_progress,
) -> Check:
    """Check that the weights in a base's files are the recorded ones. It reads each of them, in bounded memory.

    Files may name or split a tensor otherwise than the live model did. Where names and values leave a doubt, the
    model's library is asked how it loads them, by the recorded config or else by the base's `config`.
    Surplus tensors are ignored.
    """
    read = fingerprint_reader(on_progress)
    found = Base(name, revision, quantised=any(is_quantised(key, t.dtype.code) for key, t in tensors.items()))
    if expected.renumbered:
        return _verdict(expected, found, pair_by_content(expected.fingerprints, tensors, read), live=False)
    pairs = pair_with_files(expected.fingerprints, expected.ties, tensors, read)
    if config and expected.model_class and "architectures" in config:
        config = {**config, "architectures": [expected.model_class]}
    config = expected.config or config
    in_doubt = config and not (expected.quantised or found.quantised) and _leaves_doubt(expected, pairs)
    if config and in_doubt and (loaded := as_loaded(tensors, config)):
        pairs |= pair_with_files(expected.fingerprints, expected.ties, loaded, read)
    return _verdict(expected, found, pairs, live=False)


def _leaves_doubt(expected: Base, pairs: Pairs) -> bool:
    """Tell whether any parameter that the files should hold as it was recorded has no pair, or one that differs."""
    outcomes = compare_fingerprints(pairs)
    return any(
        outcomes.get(name, "different") == "different"
        for name, recorded in expected.fingerprints.items()
        if not recorded.buffer and not (name in expected.shifted and name in pairs)
    )


def _verdict(expected: Base, found: Base, pairs: Pairs, *, live: bool) -> Check:
    """Compare the pairs and word the result. A `live` base must have every recorded tensor, and files need not."""
    quantised = expected.quantised or found.quantised
    outcomes = compare_fingerprints(pairs, quantised=quantised)
    shifted = [
        name
        for name, (old, new) in pairs.items()
        if name in expected.shifted and outcomes[name] == "different" and old.shape == new.shape
        if not live or computed_alike(old, new)
    ]
    outcomes = {name: outcome for name, outcome in outcomes.items() if name not in shifted}
    absent = [name for name in expected.fingerprints if name not in pairs]
    for name in absent:
        wrong = live and not quantised and not expected.fingerprints[name].buffer
        outcomes[name] = "different" if wrong else "unknown"
    names: dict[Agreement, list[str]] = {"same": [], "sampled": [], "different": [], "unknown": []}
    for name, outcome in outcomes.items():
        names[outcome].append(name)
    total, agreed = len(outcomes) + len(shifted), len(names["same"]) + len(names["sampled"])
    given = f"{found}{', under the same name,' if found.name and str(found) == str(expected) else ''}"
    wrong_base = f"it was trained on {expected}, and {given if found.name else 'the one given'} is another base"
    if cause := _cause_in_the_script(expected, found, names["different"], pairs):
        return Check("base", "failed", cause)
    if names["different"]:
        which = listed((f"{name} (absent)" if name in absent else name for name in names["different"]), 4)
        count = f"{len(names['different']):,} of {total:,} frozen tensors"
        return Check("base", "failed", f"{wrong_base}: {count} differ by more than rounding ({which})")
    # A buffer that is not there is no news: libraries stop storing masks and position tables.
    unknown = [name for name in names["unknown"] if not (name in absent and expected.fingerprints[name].buffer)]
    if not total and not expected.fingerprinted:
        other = f", and the one given is {found}" if found.name and found.name != expected.name else ""
        return Check("base", "not checked", f"no fingerprint of its base, {expected}, was recorded{other}")
    if shifted and not unknown:
        return Check("base", "not checked", _of_shifted(expected, shifted, agreed, live=live))
    if total and not agreed and not live and not quantised:
        return Check("base", "failed", f"{wrong_base}: it has none of the {total:,} frozen tensors")
    if total and not agreed and _named_apart(expected, found):
        return Check("base", "failed", f"{wrong_base} by its name or revision; their weights cannot be compared")
    if unknown:
        cause = "quantised" if quantised else "not there to read under a name and shape that we can match"
        return Check(
            "base",
            "not checked",
            f"{len(unknown):,} of {total:,} tensors of {found} could not be compared with {expected}, on which it "
            f"was trained, since they are {cause} ({listed(unknown, 3)}); the other {agreed:,} match",
        )
    sampled = f" ({len(names['sampled']):,} by samples, as they were rounded otherwise)" if names["sampled"] else ""
    return Check("base", "passed", f"{agreed:,} frozen tensors match {expected}{sampled}")


def _of_shifted(expected: Base, names: list[str], agreed: int, *, live: bool) -> str:
    changed = f"{expected.shifted[names[0]]} changed {len(names):,} of its weights ({listed(names, 2)})"
    if live:
        outcome = "and this time they came out nearly, but not bit for bit, as they did in training"
    else:
        outcome = "so those cannot be compared with its files"
    return f"{changed}, {outcome}; the other {agreed:,} frozen tensors match {expected}"


def _cause_in_the_script(expected: Base, found: Base, different: list[str], pairs: Pairs) -> str | None:
    """Explain the differences if they are all of a kind that a script can make to the true base."""
    if not different or not pairs.keys() >= set(different):
        return None
    shapes = [(pairs[name][0].shape, pairs[name][1].shape) for name in different]
    if all(old != new and old[1:] == new[1:] and old and new for old, new in shapes) and len(different) < len(pairs):
        return (
            f"{listed(different, 3)} had {shapes[0][0][0]:,} rows in training, and {shapes[0][1][0]:,} in {found}, "
            "which is otherwise the same. If the script resized them, the checkpoint does not hold the new rows"
        )
    if all(name in expected.shifted for name in different):
        return (
            f"{expected.shifted[different[0]]} changes weights of the base, and {len(different):,} of them "
            f"({listed(different, 2)}) did not come out as they did in training. Either the adapter was made with "
            f"other settings, data or random numbers, or those weights differ from the ones in {expected}"
        )
    return None


def _named_apart(a: Base, b: Base) -> bool:
    return any(x and y and x != y for x, y in ((a.name, b.name), (a.revision, b.revision)))
