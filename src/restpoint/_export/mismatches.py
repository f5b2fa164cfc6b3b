"""How a set of tensors differs from what it must be, and the likely cause."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from restpoint._errors import MismatchError
from restpoint._format.tensors import Shape
from restpoint._log import listed


class Differences(NamedTuple):
    missing: list[str]
    surplus: list[str]
    reshaped: Mapping[str, tuple[Shape, Shape]]
    """The shape here, and the one that is needed."""
    parted: Mapping[str, str] = MappingProxyType({})
    """Tensors that differ from the one that the config ties them to."""

    def __bool__(self) -> bool:
        return bool(self.missing or self.surplus or self.reshaped or self.parted)

    def error(self, subject: str, target: str, advice: str = "") -> MismatchError:
        shapes = [f"{name} is {list(here)}, not {list(there)}" for name, (here, there) in self.reshaped.items()]
        kinds = {"missing": self.missing, "unexpected": self.surplus, "of another shape": shapes}
        kinds["tied by the config, yet different"] = [f"{name} and {other}" for name, other in self.parted.items()]
        lines = [f"{subject} does not fit {target}. Nothing was written."]
        lines += [f"  {len(names):,} {kind}: {listed(names)}" for kind, names in kinds.items() if names]
        return MismatchError("\n".join([*lines, f"Likely cause: {self.cause()}", advice]).rstrip())

    def cause(self) -> str:
        if cause := self.prefix_cause():
            return cause
        if self.reshaped and not (self.missing or self.surplus) and len(self.reshaped) <= 4:
            return _shape_cause(*next(iter(self.reshaped.items())))
        if self.reshaped:
            return "another size or kind of model."
        if self.parted:
            return "they were trained apart. To keep both, give --set tie_word_embeddings=false."
        if not self.surplus:
            return "it holds only a part of the model. If the rest was frozen, --merge takes that from the base."
        if not self.missing:
            return "it holds more than the model. --without NAME leaves a module out."
        return "another architecture."

    def prefix_cause(self) -> str | None:
        """The change of prefix that would explain most of the unexpected names."""
        tails = {tail: name for name in self.missing for tail in _tails(name)}
        votes: Counter[tuple[str, str]] = Counter()
        for name in self.surplus:
            if tail := next((tail for tail in _tails(name) if tail in tails), None):
                votes[name.removesuffix(tail), tails[tail].removesuffix(tail)] += 1
        (old, new), count = votes.most_common(1)[0] if votes else (("", ""), 0)
        if old == new or 2 * count <= len(self.surplus):
            return None
        here, there = (repr(prefix) if prefix else "none" for prefix in (old, new))
        return f"a prefix, {here} here and {there} there. Try --rename {old}={new}"


def _tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[first:]) for first in range(max(1, len(parts) - 1))]


def _shape_cause(name: str, shapes: tuple[Shape, Shape]) -> str:
    here, there = shapes
    axes = [axis for axis, (a, b) in enumerate(zip(here, there, strict=False)) if a != b]
    if len(here) == len(there) > 2 and axes == [1]:
        inpainting = " An inpainting UNet has 9, and needs an inpainting pipeline." if 9 in (here[1], there[1]) else ""
        return f"{here[1]} input channels in the checkpoint, against {there[1]}.{inpainting}"
    if len(here) == len(there) and axes == [0]:
        return (
            f"{here[0]:,} rows in {name} against {there[0]:,}: tokens were added, or the number of labels differs. "
            "--set changes the config to match."
        )
    return "a setting in the config differs from the one in training. --set changes it."
