"""All that restpoint knows of the insides of `datasets.IterableDataset`, whose `state_dict` may be incomplete."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from restpoint._torch.wrappers import is_instance

# The stages whose state says all about their position. tests/data/test_hf_streams.py tries them.
_COMPLETE = frozenset(
    {
        "ArrowExamplesIterable",
        "CyclingMultiSourcesExamplesIterable",
        "ExamplesIterable",
        "FilteredExamplesIterable",
        "FormattedExamplesIterable",
        "HorizontallyConcatenatedMultiSourcesExamplesIterable",
        "InterleavedShardsExamplesIterable",
        "MappedExamplesIterable",
        "RandomlyCyclingMultiSourcesExamplesIterable",
        "RebatchedArrowExamplesIterable",
        "RepeatExamplesIterable",
        "SelectColumnsIterable",
        "SkipExamplesIterable",
        "StepExamplesIterable",
        "TakeExamplesIterable",
        "VerticallyConcatenatedMultiSourcesExamplesIterable",
    }
)


def is_hf_stream(value: object) -> bool:
    """Tell whether this is a stream with the library's own state. A subclass may never have set that up."""
    return is_instance(value, "datasets", "IterableDataset") and "_starting_state_dict" in vars(value)


class HfStream:
    """One stream of the `datasets` library, which may lie inside the loader's dataset."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._loaded_by_user = stream._starting_state_dict
        self._stages = list(_stages(stream._ex_iterable))

    def user_code(self) -> list[Any]:
        """Return the functions that it maps, filters or generates with, and their arguments."""
        names = ("function", "fn_kwargs", "generate_examples_fn")
        return [getattr(stage, name) for stage in self._stages for name in names if hasattr(stage, name)]

    def gap(self) -> str | None:
        """Name what its state leaves out, if anything."""
        for stage in self._stages:
            if (kind := type(stage).__name__) == "BufferShuffledExamplesIterable":
                return "its shuffle buffer"
            if kind not in _COMPLETE:
                return f"what its {kind} holds"
            if inspect.iscoroutinefunction(getattr(stage, "function", None)):
                return "the calls of its async function that are in flight"
            if getattr(stage, "is_batch_accumulate_arrow_table_function", False):
                return "the batch that it is gathering"
        return None

    @property
    def runs_user_code_again(self) -> bool:
        """Whether loading a state runs a generator or a batched function again, on samples that were already used."""
        return any(getattr(stage, "batched", False) or hasattr(stage, "generate_examples_fn") for stage in self._stages)

    def forget_loaded_state(self) -> None:
        """Undo `load_state_dict`, which would otherwise apply to every later iteration of the same epoch."""
        self._stream._starting_state_dict = self._loaded_by_user

    def enter_worker(self, *, sets_epoch: bool) -> None:
        """Prepare a worker's own copy of the stream."""
        stream = self._stream
        if sets_epoch and isinstance(stream._epoch, torch.Tensor):
            # The workers share this number, and `set_epoch` adds a difference to it, which two could do at once.
            stream._epoch = stream._epoch.clone()
        prepare = stream._prepare_ex_iterable_for_iteration

        # A worker's state describes its share of the shards. The library loads it into that share, but first into the
        # whole stream, where it may not fit.
        def prepare_without_state(*args: Any, **kwargs: Any) -> Any:
            loaded, stream._starting_state_dict = stream._starting_state_dict, None
            try:
                return prepare(*args, **kwargs)
            finally:
                stream._starting_state_dict = loaded

        stream._prepare_ex_iterable_for_iteration = prepare_without_state


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for inner in [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ()):
        yield from _stages(inner)
