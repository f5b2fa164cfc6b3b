"""Gives each rank its part of a module or an optimizer that is split among the ranks, as into pipeline stages."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import xxhash

from restpoint._dist.group import ProcessGroup
from restpoint._format.reader import Reader, StoredEntry
from restpoint._log import listed
from restpoint._state.entry import Entry
from restpoint._state.optimizer_groups import without_parameters
from restpoint._state.plan import RestorePlan
from restpoint._torch.shards import GlobalTensor, describe


class LiveParts:
    """The members that this rank has of each entry, and those that only other ranks have.

    Making one is an exchange among all ranks. If the group cannot reach them, no other rank is known to have anything.
    """

    def __init__(self, entries: Mapping[str, Entry], group: ProcessGroup) -> None:
        self._entries, self._group = entries, group
        self._own: dict[str, frozenset[str]] = {}
        self._elsewhere: dict[str, set[str]] = {}
        if group.size == 1:
            return
        channel = group.channel()
        with channel.propagate_errors():
            found = {name: entry.members() for name, entry in entries.items()}
            self._own = {name: frozenset(members) for name, members in found.items() if members is not None}
            keys = {name: xxhash.xxh3_64_intdigest(repr(sorted(own)).encode()) for name, own in self._own.items()}
            if (asked := channel.scatter(keys, _first_of_each_part)) is not None:
                union = channel.gather_broadcast({name: self._own[name] for name in asked}, _union)
                self._elsewhere = {name: union[name] - own for name, own in self._own.items() if name in union}

    def choose(self, reader: Reader, name: str, saved: StoredEntry, plan: RestorePlan) -> StoredEntry:
        """Keep what this rank saved if it holds the same part again, and else give all that the ranks saved."""
        own, same_ranks = self._own.get(name), reader.ranks == self._group.size
        if saved.members is not None:
            _use_patterns(name, reader.entries[saved.name].tensors if saved.role == "weights" else (), plan)
        # An entry that cannot name its members, such as an adapter, finds out by itself if a part is not its own.
        is_other_part = saved.members is not None and (
            reader.why_not_whole(saved.name) is None if own is None else own != frozenset(saved.members)
        )
        if same_ranks and not is_other_part:
            self._check_meshes(reader, name, saved, plan)
            return saved
        if reason := reader.why_not_whole(saved.name):
            plan.mismatch(
                f"{name} can be restored only on the {reader.ranks} ranks that saved it, split as it was: {reason}"
            )
        elif same_ranks and saved.role == "weights":
            plan.note(f"{name} is split in another way than when it was saved, so the run is not bit for bit the same.")
        if saved.role == "optimizer" and reader.is_split(saved.name):
            differing = reader.rank_local_entries()
            if schedulers := [n for n in self._entries if differing.get(n) == "scheduler" and not plan.skips(n)]:
                plan.mismatch(f"{listed(schedulers)} differed between the ranks, and cannot follow {name}'s new split")
        return reader.entries[saved.name] if is_other_part else saved

    def narrow(self, name: str, saved: StoredEntry, plan: RestorePlan) -> StoredEntry:
        """Leave out what other ranks restore. What no rank has stays in, and is reported as any surplus is."""
        if not (others := self._elsewhere.get(name)):
            return saved
        if saved.role == "optimizer":
            tree = without_parameters(name, saved, others, plan)
            return replace(saved, value=lambda: tree)
        _use_patterns(name, others, plan)
        tensors = {key: tensor for key, tensor in saved.tensors.items() if key not in others}
        extra = {key: value for key, value in (saved.value() or {}).items() if key not in others}
        return replace(saved, tensors=tensors, value=lambda: extra)

    def _check_meshes(self, reader: Reader, name: str, saved: StoredEntry, plan: RestorePlan) -> None:
        """Report weights of which this rank has a copy of its own, if it now shares them with other ranks."""
        if saved.role != "weights" or not saved.copies or reader.is_data_parallel(saved.name):
            return
        held = self._entries[name].held()
        for key in saved.copies.keys() & held.keys() if name in self._own else ():
            live = describe(held[key])
            here = (live.ranks or range(self._group.size)) if isinstance(live, GlobalTensor) else [self._group.rank]
            if sorted(here) != list(saved.copies[key]) and not plan.skips(name, key):
                return plan.mismatch(
                    f"{name} differed between ranks, as pipeline stages or experts do, and is laid out in another way "
                    f"here: {key} was held by rank {listed(saved.copies[key])}, and is held by rank {listed(here)}"
                )
        return None


def _use_patterns(entry: str, names: Collection[str], plan: RestorePlan) -> None:
    """Let `skip` and `grow` name tensors that lie on other ranks."""
    for name in names if plan.skip or plan.growth.patterns else ():
        plan.skips(entry, name)
        plan.growth.names(entry, name)


def _first_of_each_part(by_rank: list[dict[str, int]]) -> list[list[str] | None]:
    """Tell each rank the entries whose members it must send. Tell all None if no entry is split."""
    firsts: dict[str, dict[int, int]] = {}
    for rank, keys in enumerate(by_rank):
        for name, key in keys.items():
            firsts.setdefault(name, {}).setdefault(key, rank)
    split = {name: set(ranks.values()) for name, ranks in firsts.items() if len(ranks) > 1}
    return [[name for name in split if rank in split[name]] if split else None for rank in range(len(by_rank))]


def _union(by_rank: list[dict[str, frozenset[str]]]) -> dict[str, set[str]]:
    union: dict[str, set[str]] = {}
    for name, members in (item for entries in by_rank for item in entries.items()):
        union.setdefault(name, set()).update(members)
    return union
