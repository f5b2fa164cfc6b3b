"""What differs between the torch versions that restpoint runs on."""

from typing import Any

import torch


def scheduler_state(scheduler: Any) -> Any:
    """Return a scheduler's state dict, without the function that older versions leave in SWALR's."""

    def plain(state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        if isinstance(state.get("_schedulers"), list):
            state = state | {"_schedulers": list(map(plain, state["_schedulers"]))}
        return (
            {k: item for k, item in state.items() if k != "anneal_func"}
            if callable(state.get("anneal_func"))
            else state
        )

    return plain(scheduler.state_dict())


def picked(tensor: torch.Tensor, places: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Index a tensor with one tensor of positions for each axis. Older versions can do so for float8 only as bytes."""
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return picked(tensor.view(torch.uint8), places).view(tensor.dtype)
    return tensor.index_select(0, places[0]) if len(places) == 1 else tensor[places]
