"""Lightning's .ckpt: a torch.save file with known keys."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.contents import as_state, entry_of_any, state_entry, weight_sets
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.saved import SavedReader
from restpoint._foreign.values import number_in, plain
from restpoint._format.reader import Role, Traits

_LISTS: dict[str, Role] = {"optimizer_states": "optimizer", "lr_schedulers": "scheduler"}
BOOKKEEPING = ("loops", "callbacks", "global_step")


class LightningReader(SavedReader):
    """Reads a `.ckpt` file that Lightning wrote itself."""

    kind = "lightning"
    traits = Traits(integration="lightning")

    @classmethod
    def recognises_file(cls, folder: Folder, key: str) -> bool:
        if not super().recognises_file(folder, key):
            return False
        tree = as_state(folder.torch_file(key).value)
        if not isinstance(tree, dict) or not isinstance(weights := as_state(tree.get("state_dict")), dict):
            return False
        marked = "pytorch-lightning_version" in tree or ("global_step" in tree and "optimizer_states" in tree)
        return marked and all(isinstance(name, str) for name in weights)

    def read_entries(self) -> Iterable[ForeignEntry]:
        yield from weight_sets("model", as_state(self.tree["state_dict"]))
        yield from entries_beside_weights(self.tree)

    @property
    def metrics(self) -> Mapping[str, float]:
        return monitored_scores(self.tree)

    @property
    def details(self) -> Mapping[str, Any]:
        names = [name for name, entry in self.entries.items() if entry.role == "value" and name not in BOOKKEEPING]
        return {name: plain(as_state(self.entries[name].value())) for name in names}


def entries_beside_weights(tree: dict[Any, Any]) -> Iterator[ForeignEntry]:
    """Yield the optimizers and schedulers, the precision plugin's scaler, and what `on_save_checkpoint` added."""
    for key, value in tree.items():
        if key in _LISTS and isinstance(value, list):
            for number in range(min(len(value), 64)):
                yield state_entry(_LISTS[key], _LISTS[key], partial(value.__getitem__, number))
        elif key != "state_dict":
            yield from entry_of_any(str(key), value)


def monitored_scores(tree: dict[Any, Any]) -> dict[str, float]:
    """Give the score that each ModelCheckpoint callback monitors."""
    callbacks = tree.get("callbacks")
    states = [state for state in callbacks.values() if isinstance(state, dict)] if isinstance(callbacks, dict) else []
    scores = {s["monitor"]: number_in(s.get("current_score")) for s in states if isinstance(s.get("monitor"), str)}
    return {name: score for name, score in scores.items() if score is not None}
