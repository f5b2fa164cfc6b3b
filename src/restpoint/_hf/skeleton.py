"""What Transformers or Diffusers says a config calls for. The model is built without values, and runs no remote code.

How stored names map to live ones is the library's knowledge, and differs by release. It is asked, never guessed.
"""

import copy
import importlib.util
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from restpoint._errors import MismatchError
from restpoint._export.configs import Config
from restpoint._export.package import Tensor
from restpoint._format.tensors import Shape, StoredTensor

_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
}


class Routes(NamedTuple):
    """Where stored tensors go in the live model. Those that the loader passes over are in none of these."""

    renamed: dict[str, str]
    """The live name of each one that is loaded as it is."""
    parts: list[str]
    """Those that are fused, split or transposed on the way."""
    converted: dict[str, StoredTensor]
    """What the parts become, by live name. Their values are worked out only if they are read."""
    unknown: list[str]


class Skeleton:
    def __init__(self, model: Any, config: Config) -> None:
        self._model = model
        self._config = config
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self.ties: dict[str, str] = dict(getattr(model, "all_tied_weights_keys", None) or {})
        optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
        self.required = [n for n in self.shapes if n not in self.ties and not any(re.search(p, n) for p in optional)]

    @property
    def always_ties(self) -> bool:
        """Whether no setting unties its embeddings. The loader of such a model keeps two that differ."""
        return untied(self._config) == self._config

    def routes(self, stored: Mapping[str, Tensor]) -> Routes:
        from restpoint._hf.names import live_names, live_tensors

        if hasattr(self._model, "base_model_prefix"):
            live = live_names(self._model, stored)
        else:
            # Diffusers renames the keys of a state dict in place. Here the values are the names that they had.
            names = {name: name for name in stored}
            self._model._fix_state_dict_keys_on_load(names)
            live = {old: (new, False) for new, old in names.items()}
        parts = {
            name: t for name, t in stored.items() if live.get(name, ("", False))[1] and isinstance(t, StoredTensor)
        }
        rest = {name: live[name][0] for name in stored if name in live and name not in parts}
        return Routes(
            {name: new for name, new in rest.items() if new in self.shapes},
            list(parts),
            live_tensors(self._model, parts) if parts else {},
            [name for name, new in rest.items() if new not in self.shapes],
        )


def skeleton_of(config: Config) -> Skeleton | None:
    """None if no installed library has this model. Raises MismatchError if it has, and the config builds none."""
    if "quantization_config" in config:
        return None
    with _quietly():
        model_class = _diffusers_class(config) if "_class_name" in config else _transformers_class(config)
        if model_class is None:
            return None
        import torch

        try:
            with torch.device("meta"):
                if "_class_name" in config:
                    return Skeleton(model_class.from_config(config), config)
                return Skeleton(model_class._from_config(_parsed(config), attn_implementation="eager"), config)
        except ImportError:
            return None
        except Exception as error:
            raise MismatchError(
                f"The config does not build a {model_class.__name__} ({type(error).__name__}: {error}). "
                "Nothing was written."
            ) from error


def class_for_task(config: Config, task: object) -> str | None:
    """The Transformers class that a PEFT task type stands for."""
    if task not in _TASKS or not _installed("transformers"):
        return None
    from transformers.models.auto import modeling_auto

    name = getattr(modeling_auto, _TASKS[str(task)]).get(config.get("model_type"))
    return name if isinstance(name, str) else None


def untied(config: Config) -> Config:
    """The config for separate input and output embeddings.

    In some models that setting also changes the arithmetic. They keep it: the loader ties no tensors that differ.
    """
    result: Config = copy.deepcopy(config) | {"tie_word_embeddings": False}
    if isinstance(result.get("text_config"), dict):
        result["text_config"]["tie_word_embeddings"] = False
    with _quietly():
        if _transformers_class(config) is None:
            return result
        before, after = (_parsed(each).to_dict() for each in (config, result))
    same = all(before[key] == after.get(key) for key in before.keys() - {"tie_word_embeddings", "text_config"})
    return result if same else config


def _parsed(config: Config) -> Any:
    import transformers

    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def _transformers_class(config: Config) -> Any:
    names = config.get("architectures")
    if not (isinstance(config.get("model_type"), str) and isinstance(names, list) and names):
        return None
    if not _installed("transformers"):
        return None
    import transformers

    known = config["model_type"] in transformers.CONFIG_MAPPING and int(transformers.__version__.split(".")[0]) >= 5
    return getattr(transformers, str(names[0]), None) if known else None


def _diffusers_class(config: Config) -> Any:
    if not _installed("diffusers"):
        return None
    import diffusers

    return getattr(diffusers, str(config["_class_name"]), None)


def _installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


@contextmanager
def _quietly() -> Iterator[None]:
    """What a library has to say of a model that is never run is no news to the user."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
