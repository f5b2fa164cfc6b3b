"""Captures a state for a save, and agrees with the other ranks on who writes what."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from restpoint._collector import collector_paused
from restpoint._dist.group import Channel, ProcessGroup
from restpoint._log import listed, log
from restpoint._save.census import Census, Standing
from restpoint._save.names import place_processors
from restpoint._save.plan import PlannedTensor, SavePlan
from restpoint._save.records import RankRecords
from restpoint._save.replicas import Comparison, RankLocal, compare_replicas, gather_whole_files
from restpoint._state.app_state import AppState
from restpoint._state.entry import EntryState
from restpoint._state.memo import form_of


class Captured:
    """A state at the moment of a save, with the plan for it."""

    def __init__(
        self, states: list[EntryState], rank_local: RankLocal, standings: Mapping[str, Standing], plan: SavePlan
    ) -> None:
        self.states, self.plan = states, plan
        self._rank_local, self._standings = rank_local, standings
        self._tensors: dict[str, Any] = {state.name: state.tensors for state in states}

    def live(self, items: Iterable[PlannedTensor]) -> list[Any]:
        """Return the tensor that each item is a part of."""
        return [self._tensors[item.entry][item.name] for item in items]

    def sources(self, items: Sequence[PlannedTensor]) -> list[torch.Tensor]:
        """Return the local tensor that holds each item's values."""
        pairs = zip(items, self.live(items), strict=True)
        return [tensor if item.part is None else tensor.values[item.part] for item, tensor in pairs]

    def records(self, rank: int, app_state: AppState) -> RankRecords:
        """Return this rank's records for the manifest, with their trees."""
        records = RankRecords(rank, self._rank_local, app_state.synchronized() if rank else ())
        for state in self.states:
            records.add(state, self.plan.records[state.name], self._standings.get(state.name) or Standing())
        return records

    def late_files(self) -> dict[str, bytes]:
        """Return the configs, indexes and tokenizer files, which rank 0 writes after the weights."""
        return {key: data for state in self.states for key, data in state.files.items()} | self.plan.indexes


class Capturer:
    """Captures one state again and again, and keeps the plan for as long as the state keeps its shape."""

    def __init__(self, group: ProcessGroup, channel: Channel) -> None:
        self._group, self._channel = group, channel
        self._shape: object = None
        self._comparison: Comparison | None = None
        self._plan: SavePlan | None = None
        self._drifted: set[str] = set()

    @collector_paused()
    def capture(self, app_state: AppState, *, preview: bool = False) -> Captured:
        """Capture the state and plan its save, together with the other ranks."""
        channel = self._channel
        with channel.propagate_errors():
            states = app_state.capture(preview=preview)
            place_processors(states)
            gather_whole_files(states)
            # An optimizer's tensors do not show which parameters it has, until it has state for them.
            optimizers = app_state.optimizers() if self._group.size > 1 else []
            shape = [_shape_of(state) for state in states], [entry.members() for entry in optimizers]
            if channel.gather_broadcast(shape != self._shape, any):
                self._comparison = self._plan = None
                self._shape = shape
            rank_local, standings = self._compare(states, app_state)
            if self._plan is None:
                split = {name for name, standing in standings.items() if standing.is_joined}
                self._plan = SavePlan(states, rank_local.tensors, split, self._group, channel)
            captured = Captured(states, rank_local, standings, self._plan)
            if (compared := captured.plan.compared) is not None:
                shards = {key: captured.sources(items) for key, items in compared.items()}
                self._warn_of_drift(compare_replicas(shards, channel))
        return captured

    def _compare(self, states: list[EntryState], app_state: AppState) -> tuple[RankLocal, Mapping[str, Standing]]:
        """Find out what this rank holds as its own, and drop the plan if that has changed on any rank."""
        if self._group.size == 1:
            return RankLocal({}, set(), set()), {}
        states = [state for state in states if state.role != "files"]
        if self._comparison is None:
            members = {name: entry.members() for name, entry in app_state.entries().items()}
            census = Census(states, members, app_state.mutated_in_forward(), self._channel)
            self._comparison = Comparison(census, states)
        standings = self._comparison.standings
        for state in states:
            if untied := standings[state.name].untied:
                state.aliases = {name: first for name, first in state.aliases.items() if name not in untied}
        rank_local, changed = self._comparison.find_rank_local(states, self._channel)
        if changed:
            self._plan = None
        return rank_local, standings

    def _warn_of_drift(self, entries: list[str]) -> None:
        if (new := sorted(set(entries) - self._drifted)) and self._group.is_rank0:
            log.warning(
                "Sharded tensors of %s are declared to be replicas on several ranks, but their values differ. Only one "
                "rank's copy is saved, so a resume will not be bit for bit. Seed all ranks alike when you build the "
                "model, and look for a forward pass or a hook that changes its parameters.",
                listed(new),
            )
        self._drifted.update(entries)


def _shape_of(state: EntryState) -> object:
    """Return everything about an entry that a save plan depends on."""
    files = [(file.key, dict(file.tensors), dict(file.metadata), file.whole) for file in state.weight_files]
    return (
        state.name,
        state.role,
        state.folder,
        form_of(state.tensors),
        files,
        list(state.files),
        state.aliases,
        state.buffers,
        list(state.tree) if state.role == "weights" and isinstance(state.tree, dict) else None,
    )
