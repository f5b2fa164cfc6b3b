"""Explains why a set of tensors does not fit a model."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from restpoint._errors import MismatchError
from restpoint._format.tensors import Shape
from restpoint._log import listed, option


class Mismatches(NamedTuple):
    """The ways in which a set of tensors differs from what a model needs. It is false if there are none."""

    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()
    reshaped: Mapping[str, tuple[Shape, Shape]] = {}
    """The shape that each has, and the one that is needed."""
    untied: Mapping[str, str] = {}
    """Tensors that differ from the one that the config ties them to."""
    can_untie: bool = True

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.reshaped or self.untied)

    def error(self, subject: str, target: str, advice: str = "") -> MismatchError:
        """Make the error that lists the mismatches and their likely cause."""
        shapes = [f"{name} is {list(here)}, not {list(there)}" for name, (here, there) in self.reshaped.items()]
        kinds = {"missing": self.missing, "unexpected": self.unexpected, "of another shape": shapes}
        kinds["tied by the config, yet different"] = [f"{name} and {other}" for name, other in self.untied.items()]
        lines = [f"{subject} does not fit {target}. Nothing was written."]
        lines += [f"  {len(names):,} {kind}: {listed(names)}" for kind, names in kinds.items() if names]
        return MismatchError("\n".join([*lines, f"Likely cause: {self._cause()}", advice]).rstrip())

    def _cause(self) -> str:
        if holds_adapter(self.unexpected):
            return "it was saved with an adapter inside it. Merge that with PEFT, or save the adapted model by itself."
        if cause := prefix_cause(self.missing, self.unexpected):
            return cause
        if self.reshaped and not (self.missing or self.unexpected) and len(self.reshaped) <= 4:
            return _shape_cause(*next(iter(self.reshaped.items())))
        if self.reshaped:
            return "another size or kind of model."
        if self.untied and not self.can_untie:
            return "they were trained apart, and Transformers 4 cannot load this model so. Transformers 5 can."
        if self.untied:
            return f"they were trained apart. To keep both, give {option('set', {'tie_word_embeddings': False})}."
        if not self.unexpected:
            merge = option("merge", True)
            return f"it holds only a part of the model. If the rest was frozen, {merge} takes that from the base."
        if not self.missing:
            return f"it holds more than the model. {option('without', ['NAME'])} leaves a module out."
        return "another architecture."


def holds_adapter(names: Iterable[str]) -> bool:
    """Tell whether a model's tensors include a layer that PEFT has wrapped."""
    return any(".base_layer." in name for name in names)


def prefix_cause(missing: Sequence[str], unexpected: Sequence[str]) -> str | None:
    """Describe the change of prefix that would turn most of the unexpected names into missing ones, if one would."""
    tails = {tail: name for name in missing for tail in _tails(name)}
    votes: Counter[tuple[str, str]] = Counter()
    for name in unexpected:
        if tail := next((tail for tail in _tails(name) if tail in tails), None):
            votes[name.removesuffix(tail), tails[tail].removesuffix(tail)] += 1
    (old, new), count = votes.most_common(1)[0] if votes else (("", ""), 0)
    if old == new or 2 * count <= len(unexpected):
        return None
    here, there = (repr(prefix) if prefix else "none" for prefix in (old, new))
    return f"a prefix, {here} here and {there} there. Try {option('rename', {old: new})}"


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
            f"{option('set')} changes the config to match."
        )
    return f"a setting in the config differs from the one in training. {option('set')} changes it."
