"""Makes one rank's records for the manifest."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from restpoint._format.manifest import DATA_PARALLEL, OWN_DETAILS, EntryRecord, TensorRecord
from restpoint._save.census import Ranks, Standing
from restpoint._save.names import values_key
from restpoint._save.replicas import RankLocal
from restpoint._state.entry import EntryState
from restpoint._torch.shards import GlobalTensor


class RankRecords:
    """The records that one rank gives for a save, and the trees that it writes, by file and entry."""

    def __init__(self, rank: int, local: RankLocal, data_parallel: Collection[str]) -> None:
        self.entries: list[EntryRecord] = []
        self.trees: dict[str, dict[str, Any]] = defaultdict(dict)
        self._rank, self._local, self._data_parallel = rank, local, data_parallel

    def add(self, state: EntryState, tensors: list[TensorRecord], standing: Standing) -> None:
        own = self._local.tensors.get(state.name, {})
        if self._rank == 0 or (standing.part is not None and self._rank == standing.first_rank):
            self._add_common(state, [tensor for tensor in tensors if tensor.name not in own], standing)
        if own or state.name in self._local.trees or state.name in self._local.details:
            self._add_local(state, [tensor for tensor in tensors if tensor.name in own], own)

    def _add_common(self, state: EntryState, tensors: list[TensorRecord], standing: Standing) -> None:
        """Add the common record, or this part's share of it."""
        record = EntryRecord(state.name, state.role, tensors if self._rank == 0 or standing.is_joined else [])
        if standing.part is not None and standing.part.ranks[0] == self._rank:
            record.parts = [standing.part]
        if self._rank == 0:
            record.layout, record.folder, record.details = state.layout, state.folder, state.details
            record.values = self._keep_tree(state, None)
        self.entries.append(record)

    def _add_local(self, state: EntryState, tensors: Sequence[TensorRecord], holders: Mapping[str, Ranks]) -> None:
        """Add the record of this rank's own state, and one for each sharded copy whose first rank it is."""
        marks = {DATA_PARALLEL: True} if state.role == "weights" and state.name in self._data_parallel else {}
        plain, sharded = [], defaultdict(list)
        for tensor in tensors:
            if not isinstance(state.tensors[tensor.name], GlobalTensor):
                plain.append(tensor)
            elif holders[tensor.name][0] == self._rank:
                sharded[holders[tensor.name]].append(tensor)
        details = marks | ({OWN_DETAILS: state.details} if state.name in self._local.details else {})
        values = self._keep_tree(state, self._rank)
        self.entries.append(EntryRecord(state.name, state.role, plain, values, details=details, rank=self._rank))
        self.entries += [
            EntryRecord(state.name, state.role, held, details=marks, rank=self._rank, ranks=list(ranks))
            for ranks, held in sharded.items()
        ]

    def _keep_tree(self, state: EntryState, rank: int | None) -> str | None:
        if state.tree is None:
            return None
        self.trees[key := values_key(state, rank)][state.name] = state.tree
        return key
