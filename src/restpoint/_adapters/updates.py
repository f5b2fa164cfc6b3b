"""Works out what an adapter does to one module of its base, in NumPy, from its stored factors."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from restpoint._errors import MismatchError
from restpoint._format.dtypes import Array, as_float32
from restpoint._format.spans import load_spans
from restpoint._format.tensors import StoredTensor

MERGEABLE = frozenset({"lora", "loha", "lokr", "full"})
_BLOCK = 1 << 20
_BATCH = 16 << 20


class UnknownFactorsError(MismatchError):
    """A module has all of its factors, but in shapes that restpoint cannot combine. Its library may be able to."""


def values_of(tensor: StoredTensor) -> Array:
    """Read one tensor as float32."""
    return read_values([tensor])[0]


def read_values(tensors: Sequence[StoredTensor]) -> list[Array]:
    """Read tensors as float32. Small ones share a checksummed block, which one call reads only once."""
    targets = [np.empty(tensor.shape, tensor.dtype.bits) for tensor in tensors]
    load_spans(span for tensor, bits in zip(tensors, targets, strict=True) for span in tensor.spans_into(bits))
    return [as_float32(bits, tensor.dtype) for tensor, bits in zip(tensors, targets, strict=True)]


@dataclass
class Update:
    """The factors of one module, under these names:

    lora: down, up, and perhaps mid (Tucker). loha: hada_*. lokr: lokr_*. full: diff. Any of these may have
    magnitude (DoRA) and bias. Other algorithms keep the names that they have on disk.
    """

    module: str
    """Its path in the base. LyCORIS and kohya files have underscores in place of the dots."""
    algorithm: str
    factors: dict[str, StoredTensor] = field(default_factory=dict)
    scale: float = 1.0
    multiplier: float = 1.0
    """LyCORIS's weight for the whole adapter. Under DoRA it is not the same as a factor of `scale`."""
    transposed: bool = False
    """The base stores this weight as inputs by outputs: an embedding, or GPT-2's Conv1D."""
    epsilon: float = 0.0
    """What the library adds to DoRA's norm."""
    experts: int = 1
    """How many LoRAs the factors hold side by side: one for each matrix of a parameter of fused experts."""

    @property
    def parameters(self) -> int:
        return sum(tensor.count for tensor in self.factors.values())

    @property
    def groups(self) -> int:
        """Count the groups of a LoRA whose `up` is a grouped convolution, as PEFT makes for a grouped layer.

        Its `down` reads every input channel, so the update is a dense convolution and fits no grouped weight.
        """
        up, down = (self.factors[name].shape if name in self.factors else () for name in ("up", "down"))
        if len(up) < 3 or not down or not up[1] or down[0] % up[1]:
            return 1
        return max(1, down[0] // up[1])

    @property
    def changes_weight(self) -> bool:
        """Tell whether it has more than a bias."""
        return bool(self.factors.keys() - {"bias"})

    def read(self) -> dict[str, Array]:
        """Read the factors as float32."""
        return dict(zip(self.factors, read_values(list(self.factors.values())), strict=True))

    def blocks(self, factors: Mapping[str, Array]) -> Iterator[Array]:
        """Yield the change to the weight, before DoRA and `multiplier`, in runs of rows: outputs by all else.

        Only for MERGEABLE algorithms. Raises MismatchError if the factors do not fit one another.
        """
        try:
            for block in self._unscaled(factors):
                yield block if self.scale == 1 else block * np.float32(self.scale)
        except (KeyError, ValueError, IndexError) as error:
            # No library loads a module that lacks a factor, or two matrices of different ranks.
            matrices = self.algorithm == "lora" and all(len(tensor.shape) <= 2 for tensor in self.factors.values())
            kind = MismatchError if isinstance(error, KeyError) or matrices else UnknownFactorsError
            raise kind(f"The factors of {self.module} do not make a {self.algorithm}: {self._shapes()}.") from error

    def _unscaled(self, factors: Mapping[str, Array]) -> Iterator[Array]:
        if self.experts > 1:
            pairs = (expert_factors(factors, number, self.experts) for number in range(self.experts))
            return (block for pair in pairs for block in _products(*pair))
        return _grouped_lora(factors, self.groups) if self.groups > 1 else _BLOCKS[self.algorithm](factors)

    def merged(self, weight: Array) -> Array:
        """Return the module's `weight` in float32, with this update in it."""
        base = weight.T if self.transposed else weight
        result = np.array(base, np.float32, order="C")
        matrix = result.reshape(len(result), -1)
        share = 1.0 if "magnitude" in self.factors else self.multiplier
        done, factors = 0, self.read()
        for block in self.blocks(factors):
            if block.shape[1] != matrix.shape[1] or done + len(block) > len(matrix):
                raise self._misfit(weight)
            matrix[done : done + len(block)] += block if share == 1 else block * np.float32(share)
            done += len(block)
        if done != len(matrix):
            raise self._misfit(weight)
        if "magnitude" in self.factors:
            self._rescale(result, factors["magnitude"])
        return np.ascontiguousarray(result.T) if self.transposed else result

    def bias_change(self) -> Array | None:
        """Return what to add to the module's bias, if anything."""
        if "bias" not in self.factors:
            return None
        return values_of(self.factors["bias"]).reshape(-1) * np.float32(self.scale * self.multiplier)

    def _rescale(self, weight: Array, magnitude: Array) -> None:
        """Give each output's weights the length that DoRA learned. LyCORIS can do so for each input instead."""
        by_input = self.epsilon > 0 and magnitude.ndim > 1 and magnitude.shape[0] == 1 and magnitude.size > 1
        lines = weight.swapaxes(0, 1) if by_input else weight
        if magnitude.size != len(lines):
            raise self._misfit(weight)
        flat = lines.reshape(len(lines), -1)
        ratio = magnitude.reshape(-1) / (np.sqrt(np.einsum("ij,ij->i", flat, flat, dtype=np.float64)) + self.epsilon)
        lines *= (self.multiplier * (ratio - 1) + 1).astype(np.float32).reshape(-1, *(1,) * (lines.ndim - 1))

    def _misfit(self, weight: Array) -> MismatchError:
        return MismatchError(
            f"The adapter of {self.module} ({self._shapes()}) does not fit a weight of {list(weight.shape)}."
        )

    def _shapes(self) -> str:
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in self.factors.items())


def with_factors(updates: Iterable[Update]) -> Iterator[tuple[Update, dict[str, Array]]]:
    """Yield each update with its factors' values, which are read many at a time."""
    batches: list[list[Update]] = []
    size = _BATCH
    for update in updates:
        if size >= _BATCH:
            batches.append([])
            size = 0
        batches[-1].append(update)
        size += 4 * update.parameters
    for batch in batches:
        values = iter(read_values([tensor for update in batch for tensor in update.factors.values()]))
        for update in batch:
            yield update, {name: next(values) for name in update.factors}


def expert_factors(factors: Mapping[str, Array], number: int, experts: int) -> tuple[Array, Array]:
    """Return one expert's `up` and `down`. PEFT lays `down` out expert by expert, but `up` rank by rank."""
    return np.ascontiguousarray(factors["up"][:, number::experts]), np.split(factors["down"], experts)[number]


def _matrix(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _core(middle: Array, down: Array) -> Array:
    """Multiply the input side into a Tucker core of shape [rank, rank, *kernel]."""
    return _matrix(np.einsum("ij...,jr->ir...", middle, _matrix(down)))


def _products(up: Array, down: Array) -> Iterator[Array]:
    rows = max(1, _BLOCK // max(1, down.shape[1]))
    for first in range(0, len(up), rows):
        yield up[first : first + rows] @ down


def _pair(factors: Mapping[str, Array], stem: str, core: str) -> tuple[Array, Array]:
    up, down = factors[f"{stem}_a"], factors[f"{stem}_b"]
    return (up.T, _core(factors[core], down)) if core in factors else (_matrix(up), _matrix(down))


def _lora(factors: Mapping[str, Array]) -> Iterator[Array]:
    down = _core(factors["mid"], factors["down"]) if "mid" in factors else _matrix(factors["down"])
    return _products(_matrix(factors["up"]), down)


def _grouped_lora(factors: Mapping[str, Array], groups: int) -> Iterator[Array]:
    """Multiply each group of outputs by its own share of the rank."""
    ups, downs = (np.split(_matrix(factors[name]), groups) for name in ("up", "down"))
    for up, down in zip(ups, downs, strict=True):
        yield from _products(up, down)


def _loha(factors: Mapping[str, Array]) -> Iterator[Array]:
    first, second = (_products(*_pair(factors, f"hada_w{n}", f"hada_t{n}")) for n in (1, 2))
    return (a * b for a, b in zip(first, second, strict=True))


def _lokr(factors: Mapping[str, Array]) -> Iterator[Array]:
    first, second = (
        _matrix(factors[f"lokr_w{n}"])
        if f"lokr_w{n}" in factors
        else np.matmul(*_pair(factors, f"lokr_w{n}", f"lokr_t{n}"))
        for n in (1, 2)
    )
    return ((second[:, None, :] * row[None, :, None]).reshape(len(second), -1) for row in first)


def _full(factors: Mapping[str, Array]) -> Iterator[Array]:
    yield _matrix(factors["diff"])


_BLOCKS = {"lora": _lora, "loha": _loha, "lokr": _lokr, "full": _full}
