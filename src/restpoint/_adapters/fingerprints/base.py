"""Records and checks a base: its name, its revision, and a fingerprint of each tensor that training left alone.

The record lies in `AdapterDetails.base`. Content decides whether a base is the right one: the same
weights under another name or path are accepted. The name decides only where no content can be compared.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from restpoint._adapters.details import details_of
from restpoint._adapters.fingerprints.match import Comparison, compare_fingerprints, is_quantised
from restpoint._adapters.fingerprints.record import Fingerprint, FingerprintRow, stored_fingerprint
from restpoint._adapters.names import names_in_files
from restpoint._errors import DamagedError
from restpoint._format.integrity import Check
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import Shape, StoredTensor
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
            record.name, record.revision, fingerprints, record.ties, record.quantised, record.tensors is not None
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
    return _verdict(expected, found, pairs, absent_is_wrong=True)


def check_stored_base(
    expected: Base,
    tensors: Mapping[str, StoredTensor],
    *,
    name: str | None = None,
    revision: str | None = None,
    on_progress: ProgressCallback = no_progress,
) -> Check:
    """Check that the weights in a base's files are the recorded ones. It reads each of them, in bounded memory.

    Files may name a tensor otherwise than the live model did. Such a tensor is compared with the one whose
    name differs by a prefix, or else with those left over that have its shape. Surplus tensors are ignored.
    """
    taken: dict[str, Fingerprint] = {}

    def fingerprint_of(key: str) -> Fingerprint:
        if key not in taken:
            taken[key] = stored_fingerprint(tensors[key])
            on_progress(tensors[key].nbytes)
        return taken[key]

    in_files = names_in_files(expected.fingerprints, expected.ties, tensors)
    pairs = {frozen: (expected.fingerprints[frozen], fingerprint_of(key)) for frozen, key in in_files.items()}
    spare: dict[Shape, list[str]] = {}
    for key in sorted(tensors.keys() - in_files.values()):
        spare.setdefault(tensors[key].shape, []).append(key)
    for frozen, wanted in expected.fingerprints.items():
        if frozen not in in_files and not wanted.buffer and (keys := spare.get(wanted.shape)):
            nearest = min(keys, key=lambda key: _distance(wanted, fingerprint_of(key)))
            pairs[frozen] = (wanted, fingerprint_of(nearest))
    quantised = any(is_quantised(key, tensor.dtype.code) for key, tensor in tensors.items())
    return _verdict(expected, Base(name, revision, quantised=quantised), pairs, absent_is_wrong=False)


def _distance(a: Fingerprint, b: Fingerprint) -> float:
    if len(a.samples) != len(b.samples):
        return float("inf")
    return sum(abs(x - y) for x, y in zip(a.values.tolist(), b.values.tolist(), strict=True) if x != y)


def _verdict(
    expected: Base, found: Base, pairs: Mapping[str, tuple[Fingerprint, Fingerprint]], *, absent_is_wrong: bool
) -> Check:
    """Compare the pairs and word the result. With `absent_is_wrong`, a recorded tensor without a pair fails it."""
    quantised = expected.quantised or found.quantised
    outcomes = compare_fingerprints(pairs, quantised=quantised)
    absent = [name for name in expected.fingerprints if name not in pairs]
    for name in absent:
        wrong = absent_is_wrong and not quantised and not expected.fingerprints[name].buffer
        outcomes[name] = "different" if wrong else "unknown"
    names: dict[Comparison, list[str]] = {"same": [], "sampled": [], "different": [], "unknown": []}
    for name, outcome in outcomes.items():
        names[outcome].append(name)
    total, agreed = len(outcomes), len(names["same"]) + len(names["sampled"])
    given = f"{found}{', under the same name,' if found.name and str(found) == str(expected) else ''}"
    wrong_base = f"it was trained on {expected}, and {given if found.name else 'the one given'} is another base"
    if names["different"]:
        which = listed((f"{name} (absent)" if name in absent else name for name in names["different"]), 4)
        count = f"{len(names['different']):,} of {total:,} frozen tensors"
        return Check("base", "failed", f"{wrong_base}: {count} differ by more than rounding ({which})")
    # A buffer that is not there is no news: libraries stop storing masks and position tables.
    unknown = [name for name in names["unknown"] if not (name in absent and expected.fingerprints[name].buffer)]
    if not total and not expected.fingerprinted:
        other = f", and the one given is {found}" if found.name and found.name != expected.name else ""
        return Check("base", "not checked", f"no fingerprint of its base, {expected}, was recorded{other}")
    if total and not agreed and not absent_is_wrong and not quantised:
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


def _named_apart(a: Base, b: Base) -> bool:
    return any(x and y and x != y for x, y in ((a.name, b.name), (a.revision, b.revision)))
