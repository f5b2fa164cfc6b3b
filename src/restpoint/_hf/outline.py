"""Says which tensors a model has, and which stored tensor fills each.

The library has the answer, but importing it takes longer than most exports. So callers first try an outline that is
taken from stored weights, and go on to the library's only if that leaves a name unexplained.
"""

import re
from collections.abc import Iterator, Mapping

from restpoint._format.computed import AnyTensor
from restpoint._hf.conventions import Conventions, conventions_of
from restpoint._hf.skeleton import Config, Routes, Skeleton, skeleton_of

_VOCABULARY_PADDING = 128
"""Some models round their vocabulary up, by fewer rows than this."""


class StoredOutline:
    """A model as a set of stored tensors shows it. It has the same members as a `Skeleton`."""

    always_ties = False
    can_untie = True

    def __init__(self, stored: Mapping[str, AnyTensor], conventions: Conventions, tied: bool | None) -> None:
        """`tied` is the config's setting. Where that is silent, a tie shows in that only one of its names is stored."""
        self.prefix = conventions.prefix
        self._conventions = conventions
        self.shapes = {self._live_name(name): tensor.shape for name, tensor in stored.items()}
        counts = {alias: len(self.shapes.keys() & {alias, source}) for alias, source in conventions.ties.items()}
        self.ties = {
            alias: source
            for alias, source in conventions.ties.items()
            if (tied and counts[alias]) or (tied is None and counts[alias] == 1)
        }
        for alias, source in self.ties.items():
            shape = self.shapes[source if source in self.shapes else alias]
            self.shapes |= {alias: shape, source: shape}
        self.required = [name for name in self.shapes if name not in self.ties and not self._is_ignored(name)]
        self.knows_ties = bool(conventions.ties) or tied is False

    def routes(self, stored: Mapping[str, AnyTensor]) -> Routes:
        """Find the live name of each stored tensor."""
        live = {name: self._live_name(name) for name in stored}
        return Routes(
            renamed={name: new for name, new in live.items() if new in self.shapes},
            parts=[],
            converted={},
            unknown=[name for name, new in live.items() if new not in self.shapes and not self._is_ignored(new)],
        )

    def _live_name(self, name: str) -> str:
        return name if name.startswith(self.prefix) or name in self._conventions.ties else self.prefix + name

    def _is_ignored(self, name: str) -> bool:
        return bool(self._conventions.ignored and re.search(self._conventions.ignored, name))


ModelOutline = StoredOutline | Skeleton


def outlines_of(
    config: Config, stored: Mapping[str, AnyTensor], *, needs_ties: bool = False, recorded: Conventions | None = None
) -> Iterator[ModelOutline]:
    """Yield the outline that the stored tensors show, and then the library's, if it has this model.

    The first imports the library only to learn ties that are neither listed nor `recorded` with this config, and only
    if they matter: the caller `needs_ties`, or an embedding may be stored twice.
    """
    tied, conventions = _tie_setting(config), conventions_of(config)
    if recorded is not None:
        conventions, tied = (conventions or recorded)._replace(ties=recorded.ties), bool(recorded.ties)
    if conventions is None and tied is not False:
        shapes = [stored[name].shape for name in embeddings_in(stored, config) if len(stored[name].shape) > 1]
        if (needs_ties or len(set(shapes)) < len(shapes)) and (skeleton := skeleton_of(config)):
            conventions, tied = Conventions(ties=skeleton.ties), bool(skeleton.ties)
    yield StoredOutline(stored, conventions or Conventions(), tied)
    if skeleton := skeleton_of(config):
        yield skeleton


def embeddings_in(stored: Mapping[str, AnyTensor], config: Config) -> list[str]:
    """List the tensors that have a row for each token. These are the ones that `tie_word_embeddings` can tie."""
    sizes = set(_vocabulary_sizes(config))
    return [
        name
        for name, tensor in stored.items()
        if tensor.shape and any(0 <= tensor.shape[0] - size < _VOCABULARY_PADDING for size in sizes)
    ]


def _vocabulary_sizes(config: Config) -> Iterator[int]:
    """Yield the size of each vocabulary in a config. BERT's `type_vocab_size` counts segments, not tokens."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _vocabulary_sizes(value)
        elif str(key).endswith("vocab_size") and key != "type_vocab_size" and isinstance(value, int):
            yield value


def _tie_setting(config: Config) -> bool | None:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    return next((bool(flag) for part in parts if (flag := part.get("tie_word_embeddings")) is not None), None)
