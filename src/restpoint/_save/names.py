"""The names of a checkpoint's files."""

from collections.abc import Iterable, Sequence

from restpoint._format.blobs import is_safe_key
from restpoint._state.entry import EntryState
from restpoint._stores import folders_of

STATE = "state"


def state_key(name: str) -> str:
    """Return the key of a file of training state, which stripping deletes."""
    return f"{STATE}/{name}"


def weights_key(state: EntryState, name: str) -> str:
    """Return the key of a file beside an entry's weights, which stripping leaves."""
    return f"{state.folder}/{name}".lstrip("/")


def rank_local_key(state: EntryState, name: str) -> str:
    """Return the key of a file of one rank's own weights. Some loaders read every weights file of a model's folder."""
    return weights_key(state, f"rank_local/{name}")


def rank_tag(rank: int) -> str:
    return f"rank-{rank:05d}"


def values_key(state: EntryState, rank: int | None) -> str:
    """Return the key of the file for an entry's tree. A module's extra state stays wherever its parameters are."""
    if rank is None:
        return weights_key(state, "extra_state.json") if state.role == "weights" else state_key("values.json")
    name = f"{rank_tag(rank)}.json"
    return rank_local_key(state, name) if state.role == "weights" else state_key(name)


def place_processors(states: Sequence[EntryState]) -> None:
    """Give a folder to each tokenizer or processor whose files would overwrite others at the top of the checkpoint."""
    taken = {key: data for state in states if state.role != "files" for key, data in state.files.items()}
    for state in states:
        if state.role == "files":
            if any(taken.get(key, data) != data for key, data in state.files.items()):
                state.folder = state.name
                state.files = {f"{state.name}/{key}": data for key, data in state.files.items()}
            taken |= state.files


def check_names(states: Sequence[EntryState], weight_files: Iterable[str]) -> None:
    """Raise ValueError if files or folders would collide. Case is ignored, as it is on some disks."""
    owners = {STATE: "the training state"}
    for state in states:
        if folder := state.folder:
            usable = is_safe_key(folder) and "/" not in folder and folder.isprintable() and len(folder.encode()) < 200
            if not usable or folder.casefold().startswith((".", "restpoint.")):
                raise ValueError(
                    f"state[{state.name!r}] is saved in a folder of its name, and a folder cannot be called that. "
                    "Give the entry another name."
                )
            if folder.casefold() in owners:
                raise _collision(f"state[{state.name!r}]", owners[folder.casefold()], folder)
            owners[folder.casefold()] = f"state[{state.name!r}]"
    keys = [*weight_files, *{key: None for state in states for key in state.files}]
    at_top = [key for state in states if not state.folder for key in _keys(state)]
    for name in {key.partition("/")[0] for key in at_top}:
        if name.casefold() in owners:
            raise _collision("a file at the top of the checkpoint", owners[name.casefold()], name)
    seen = {folder.casefold() for folder in folders_of(keys)}
    for key in keys:
        if key.casefold() in seen or not is_safe_key(key):
            raise _collision("a file", "another", key)
        seen.add(key.casefold())


def _keys(state: EntryState) -> list[str]:
    return [*state.files, *(file.key for file in state.weight_files)]


def _collision(one: str, other: str, name: str) -> ValueError:
    return ValueError(f"On disk, {one} and {other} would collide as {name!r}. Give the entry another name.")
