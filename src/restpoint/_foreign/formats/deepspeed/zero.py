"""Finds each parameter's masters and optimizer state in the flat buffers that ZeRO partitions among the ranks.

Stages 1 and 2 lay a group's parameters end to end, and give each rank an equal range of that. Stage 3 gives each rank
an equal range of every parameter, and lays those end to end. Only rank 0's files are opened until values are read.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any

from restpoint._errors import DamagedError
from restpoint._foreign.flat import StoredRange, from_ranges, is_flat
from restpoint._foreign.formats.deepspeed.files import TagFiles
from restpoint._foreign.values import number_in
from restpoint._format.tensorfile import is_sane_shape
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._threads import for_each

_Flats = Callable[[], Sequence[StoredTensor]]
"""Gives one flat buffer of each rank."""


class ZeroShards:
    """The shards of stages 1 to 3."""

    def __init__(self, files: TagFiles) -> None:
        self._files = files
        self._keys = files.shard_keys
        self.first = files.shard_state(self._keys[0])
        """Rank 0's state of ZeRO's optimizer."""
        if files.is_stage_3 != ("fp32_flat_groups" in self.first):
            raise files.folder.damaged(self._keys[0], f"is of another ZeRO stage than {files.model_key}")
        self._shapes = [_shapes_in(group) for group in files.model_state["param_shapes"]]
        """The parameters of each flat buffer. A group has one buffer, or in stage 3 one for each sub-group."""

    @cached_property
    def _states(self) -> list[dict[Any, Any]]:
        """Every rank's state, once the files are seen to belong together."""
        files = self._files
        threads = 12 if files.folder.store.remote else 1
        for_each(files.folder.torch_file, [*self._keys, *files.model_keys], threads=threads)
        for key in self._keys:
            if files.partition_count(key) != files.ranks:
                raise self._stray(key, "is for another number of ranks")
        for key in files.model_keys:
            if files.dict_in(key).get("global_steps") != files.model_state.get("global_steps"):
                raise self._stray(key, "is of another step")
        states = [files.shard_state(key) for key in self._keys]
        with files.known_layout():
            steps = [_steps(state) for state in states]
        for key, own in zip(self._keys, steps, strict=True):
            if own != steps[0]:
                raise self._stray(key, "is of another step")
        return states

    def _stray(self, key: str, how: str) -> DamagedError:
        return self._files.folder.damaged(key, f"{how} than the other files, so they are not of one save")

    def check(self) -> None:
        """Raise DamagedError unless every rank's buffers fit the parameters, and all are at the same step."""
        for number in range(len(self._shapes)):
            self._flats(number, partial(self._master, number=number))
        for name, shape in self._frozen_shapes.items():
            self._frozen_fragments(name, shape)

    @property
    def has_optimizer_state(self) -> bool:
        """Whether the inner optimizer's state is there. Some scripts remove it to save space."""
        return bool(_base_state(self.first)["param_groups"])

    def masters(self) -> dict[str, StoredTensor]:
        """Give the masters of the trained parameters, by name."""
        buffers = (self._cut(n, partial(self._master, number=n)) for n in range(len(self._shapes)))
        return {name: tensor for tensors in buffers for name, tensor in tensors.items()}

    def _master(self, state: Mapping[Any, Any], number: int) -> Any:
        buffers = state["fp32_flat_groups" if self._files.is_stage_3 else "single_partition_of_fp32_groups"]
        return buffers[number] if len(buffers) == len(self._shapes) else None

    @cached_property
    def _frozen_shapes(self) -> dict[str, Shape]:
        """The frozen parameters that are partitioned. Before stage 3, the model file has them whole."""
        shapes = self._files.model_state.get("frozen_param_shapes") if self._files.is_stage_3 else None
        return _shapes_in(shapes or {})

    def frozen(self) -> dict[str, StoredTensor]:
        """Give the frozen parameters that stage 3 has partitioned, by name."""
        found = {}
        for name, shape in self._frozen_shapes.items():
            first = self._files.model_state["frozen_param_fragments"][name]
            if first.shape == shape:
                found[name] = first
            else:
                fragments = partial(self._frozen_fragments, name, shape)
                found[name] = from_ranges(first, shape, partial(_of_every_rank, fragments, 0, math.prod(shape)))
        return found

    def _frozen_fragments(self, name: str, shape: Shape) -> list[StoredTensor]:
        files = self._files
        first = files.model_state["frozen_param_fragments"][name]
        wanted = first.dtype, _share(math.prod(shape), len(self._states))
        fragments = []
        for key in files.model_keys if first.shape != shape else ():
            with files.known_layout():
                fragment = files.dict_in(key)["frozen_param_fragments"].get(name)
            if not is_flat(fragment) or (fragment.dtype, fragment.count) != wanted:
                raise self._stray(key, f"has another part of {name}")
            fragments.append(fragment)
        return fragments

    def optimizer_state(self) -> dict[str, Any]:
        """Give the inner optimizer's state dict as if it had the model's parameters, with names in place of indices."""
        base = _base_state(self.first)
        numbers = [number for group in base["param_groups"] for number in group["params"]]
        if numbers != list(range(len(self._shapes))):
            raise self._files.unsupported("optimizer with groups of its own")
        if any(group.get("use_muon") for group in base["param_groups"]):
            raise self._files.unsupported("Muon optimizer")
        state: dict[str, dict[str, Any]] = {}
        for number, fields in base["state"].items():
            flat = {}
            for field, value in fields.items():
                if isinstance(value, StoredTensor) and value.shape and field != "step":
                    least = self._master(self.first, number).count
                    if not is_flat(value) or not least <= value.count <= self._size(number):
                        raise self._files.unsupported(f"optimizer state {field!r}, which is not kept for each value")
                    flat[field] = self._cut(number, partial(_field, number=number, field=field))
            state |= by_parameter(fields, flat, list(self._shapes[number]))
        groups = [
            group | {"params": [name for number in group["params"] for name in self._shapes[number]]}
            for group in base["param_groups"]
        ]
        return {"state": state, "param_groups": groups}

    def _cut(self, number: int, pick: Callable[[Mapping[Any, Any]], Any]) -> dict[str, StoredTensor]:
        """Cut the parameters out of buffer `number`, which `pick` takes from a rank's state."""
        if not is_flat(like := pick(self.first)):
            raise self._stray(self._keys[0], "has other parameters")
        flats = cache(partial(self._flats, number, pick))
        ranges = _of_every_rank if self._files.is_stage_3 else _of_joined_ranks
        starts = self._starts(number)
        return {
            name: from_ranges(like, shape, partial(ranges, flats, start, math.prod(shape)))
            for (name, shape), start in zip(self._shapes[number].items(), starts, strict=False)
        }

    def _starts(self, number: int) -> list[int]:
        """Give where each parameter of a buffer starts, and lastly where they end."""
        counts = [math.prod(shape) for shape in self._shapes[number].values()]
        if self._files.is_stage_3:
            counts = [_share(count, self._files.ranks) for count in counts]
        elif paddings := self.first.get("param_alignment_paddings"):
            counts = [count + max(0, int(padding)) for count, padding in zip(counts, paddings[number], strict=True)]
        return list(accumulate(counts, initial=0))

    def _size(self, number: int) -> int:
        """Count the values of each rank's buffer. Before stage 3, a group is padded to give each an even number."""
        needed = self._starts(number)[-1]
        return needed if self._files.is_stage_3 else 2 * _share(needed, 2 * self._files.ranks)

    def _flats(self, number: int, pick: Callable[[Mapping[Any, Any]], Any]) -> list[StoredTensor]:
        """Take one buffer from each rank, and raise DamagedError unless each has the size that the parameters give."""
        needed, most = self._starts(number)[-1], self._size(number)
        with self._files.known_layout():
            flats = [pick(state) for state in self._states]
        for rank, (key, flat) in enumerate(zip(self._keys, flats, strict=True)):
            least = most if self._files.is_stage_3 else min(most, needed - rank * most)  # Padding may be left out.
            if not is_flat(flat) or flat.dtype != flats[0].dtype or not least <= flat.count <= most:
                raise self._stray(key, "has other parameters")
        return flats


def by_parameter(
    fields: Mapping[str, Any], cut: Mapping[str, Mapping[str, StoredTensor]], names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Give each parameter of a flat buffer its part of the fields that were `cut`, and its own copy of the others."""

    def part(name: str, field: str, value: Any) -> Any:
        # One StoredTensor under two names would be restored as one counter, which each parameter then advances.
        return cut[field][name] if field in cut else replace(value) if isinstance(value, StoredTensor) else value

    return {name: {field: part(name, field, value) for field, value in fields.items()} for name in names if fields}


def _base_state(state: Mapping[Any, Any]) -> Any:
    """Take the inner optimizer's state dict from a rank's. An elastic checkpoint has only a list of the states."""
    base = state.get("base_optimizer_state") or state.get("optimizer_state_dict") or []
    if not isinstance(base, list):
        return base
    step = {"step": state["base_optimizer_state_step"]} if "base_optimizer_state_step" in state else {}
    return {"state": dict(enumerate(base)), "param_groups": [step | {"params": [n]} for n in range(len(base))]}


def _steps(state: Mapping[Any, Any]) -> list[float | None]:
    """Read the counts of steps in a rank's state, from the first group and its first buffer."""
    base = _base_state(state)
    return [number_in(holder.get("step")) for holder in (*base["param_groups"][:1], base["state"].get(0, {}))]


def _field(state: Mapping[Any, Any], number: int, field: str) -> Any:
    return _base_state(state)["state"].get(number, {}).get(field)


def _shapes_in(shapes: Mapping[Any, Any]) -> dict[str, Shape]:
    for name, shape in shapes.items():
        if type(name) is not str or not all(type(size) is int for size in shape) or not is_sane_shape(shape):
            raise ValueError("a parameter has no valid name or shape")
    return {name: tuple(shape) for name, shape in shapes.items()}


def _share(count: int, parts: int) -> int:
    return -(-count // parts)


def _of_every_rank(flats: _Flats, start: int, count: int) -> Iterator[StoredRange]:
    """Yield a parameter's ranges in stage 3, where each rank has its share at the same place."""
    share = _share(count, len(sources := flats()))
    for rank, flat in enumerate(sources):
        if (length := min(share, count - rank * share)) > 0:
            yield StoredRange(flat, start, length)


def _of_joined_ranks(flats: _Flats, start: int, count: int) -> Iterator[StoredRange]:
    """Yield a parameter's ranges in stages 1 and 2, where the ranks' buffers follow each other."""
    sources = flats()
    firsts = list(accumulate((flat.count for flat in sources), initial=0))
    rank, stop = bisect_right(firsts, start) - 1, start + count
    while start < stop:
        end = min(stop, firsts[rank + 1])
        yield StoredRange(sources[rank], start - firsts[rank], end - start)
        rank, start = rank + 1, end
