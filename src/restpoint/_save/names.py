"""The names of a checkpoint's files."""

from collections.abc import Iterable, Sequence

from restpoint._format.blobs import is_safe_key
from restpoint._state.entry import EntryState
from restpoint._stores import folders_of

STATE = "state"


def state_key(name: str) -> str:
    return f"{STATE}/{name}"


def values_key(capture: EntryState, rank: int | None) -> str:
    """Where an entry's tree goes. A module's stays with its weights, which thinning leaves."""
    if rank is not None:
        return state_key(f"rank-{rank:05d}.json")
    return f"{capture.folder}/extra_state.json".lstrip("/") if capture.role == "weights" else state_key("values.json")


def place_processors(captures: Sequence[EntryState]) -> None:
    """Tokenizers lie at the top, where `from_pretrained` looks. One that would overwrite another gets a folder."""
    taken = {key: data for capture in captures if capture.role != "files" for key, data in capture.files.items()}
    for capture in captures:
        if capture.role == "files":
            if any(taken.get(key, data) != data for key, data in capture.files.items()):
                capture.folder = capture.name
                capture.files = {f"{capture.name}/{key}": data for key, data in capture.files.items()}
            taken |= capture.files


def check_names(captures: Sequence[EntryState], weight_files: Iterable[str]) -> None:
    """Case is ignored, as it is on the disks that a checkpoint may be copied to."""
    owners = {STATE: "the training state"}
    for capture in captures:
        if folder := capture.folder:
            usable = is_safe_key(folder) and "/" not in folder and folder.isprintable() and len(folder.encode()) < 200
            if not usable or folder.casefold().startswith((".", "restpoint.")):
                raise ValueError(f"state[{capture.name!r}] is saved in a folder of its name, which cannot be that.")
            if folder.casefold() in owners:
                raise _collision(f"state[{capture.name!r}]", owners[folder.casefold()], folder)
            owners[folder.casefold()] = f"state[{capture.name!r}]"
    keys = [*weight_files, *{key: None for capture in captures for key in capture.files}]
    at_top = [key for capture in captures if not capture.folder for key in _keys(capture)]
    for name in {key.partition("/")[0] for key in at_top}:
        if name.casefold() in owners:
            raise _collision("a file at the top of the checkpoint", owners[name.casefold()], name)
    seen = {folder.casefold() for folder in folders_of(keys)}
    for key in keys:
        if key.casefold() in seen or not is_safe_key(key):
            raise _collision("a file", "another", key)
        seen.add(key.casefold())


def _keys(capture: EntryState) -> list[str]:
    return [*capture.files, *(file.key for file in capture.weight_files)]


def _collision(one: str, other: str, name: str) -> ValueError:
    return ValueError(f"On disk, {one} and {other} would collide as {name!r}. Give the entry another name.")
