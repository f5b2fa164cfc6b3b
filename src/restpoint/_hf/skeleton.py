"""Asks Transformers or Diffusers what a config calls for: a model's tensors, its ties and its class.

The model is built on the meta device, so it has no values, and no remote code runs.
"""

import copy
import importlib.util
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from restpoint._errors import MismatchError
from restpoint._format.computed import AnyTensor
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._hf.versions import declared_ties, keeps_tied_tensors_apart, may_be_asked, with_floats

if TYPE_CHECKING:
    from restpoint._hf.hub_names import SavingRules

Config = dict[str, Any]
"""The content of a JSON config file."""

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
    """What the parts become, by live name. Their values are computed only if they are read."""
    unknown: list[str]
    """Those for which the model has no place."""


class Skeleton:
    """A model as its library builds it: its shapes and ties by live name, and the names that a loader requires."""

    knows_ties = True

    def __init__(self, model: Any, config: Config) -> None:
        self._model = model
        self._config = config
        self.prefix = f"{name}." if (name := getattr(model, "base_model_prefix", "")) else ""
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        self.ties: dict[str, str] = declared_ties(model) or {}
        optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
        self.required = [n for n in self.shapes if n not in self.ties and not any(re.search(p, n) for p in optional)]

    @property
    def always_ties(self) -> bool:
        """Whether no setting unties its embeddings. The loader of such a model keeps two that differ."""
        return keeps_tied_tensors_apart() and not self.can_untie

    @property
    def can_untie(self) -> bool:
        """Whether a setting unties its embeddings, and changes nothing else."""
        return untied(self._config) != self._config

    def knows(self, names: Iterable[str]) -> bool:
        """Tell whether the library's loader finds a place for each of these stored names."""
        from restpoint._hf.names import live_names

        live = live_names(self._model, names) if hasattr(self._model, "base_model_prefix") else {}
        return bool(live) and all(new in self.shapes for new, _ in live.values())

    def routes(self, stored: Mapping[str, AnyTensor]) -> Routes:
        """Find the live name of each stored tensor, by the library's own rules."""
        from restpoint._hf.names import live_names, live_tensors

        if hasattr(self._model, "base_model_prefix"):
            live = live_names(self._model, stored)
        else:
            # Diffusers renames the keys of a state dict in place. Here the values are the names that they had.
            names = {name: name for name in stored}
            self._model._fix_state_dict_keys_on_load(names)
            live = {old: (new, False) for new, old in names.items()}
        # Of a part that a merge has yet to compute, only the shape is asked for.
        parts = {
            name: t if isinstance(t, StoredTensor) else StoredTensor(t.dtype, t.shape, [])
            for name, t in stored.items()
            if live.get(name, ("", False))[1]
        }
        rest = {name: live[name][0] for name in stored if name in live and name not in parts}
        return Routes(
            {name: new for name, new in rest.items() if new in self.shapes},
            list(parts),
            live_tensors(self._model, parts) if parts else {},
            [name for name, new in rest.items() if new not in self.shapes],
        )

    def live_places(self, stored_names: Iterable[str]) -> dict[str, str]:
        """Give the live name of each stored tensor that a Transformers model loads without converting it."""
        from restpoint._hf.names import live_names

        routes = live_names(self._model, stored_names).items()
        return {name: live for name, (live, converted) in routes if not converted and live in self.shapes}

    def kept_in_float32(self, stored_names: Iterable[str]) -> set[str]:
        """List the stored tensors that the loader keeps in float32, when it loads in the 16-bit dtype of the config."""
        import torch

        from restpoint._hf.names import live_names

        model, names = self._model, list(stored_names)
        in_float16 = getattr(model, "_keep_in_fp32_modules", None) or ()
        if not hasattr(model, "base_model_prefix"):  # Diffusers has one list, of whole parts of a name.
            modules = {in_float16} if isinstance(in_float16, str) else set(in_float16)
            return {name for name in names if modules.intersection(name.split("."))}
        globs = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
        globs += in_float16 if model.config.dtype == torch.float16 else ()
        made_so = {name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
        live = {name: name for name in names} | {name: new for name, (new, _) in live_names(model, names).items()}
        return {
            name
            for name, new in live.items()
            if new in made_so or any(re.search(glob.replace("*", ".*"), new) for glob in globs)
        }

    def saving_rules(self, loaded_from: Iterable[str]) -> "SavingRules":
        """Return what `save_pretrained` does to the tensors of this model, had it been loaded from these names."""
        from restpoint._hf.hub_names import SavingRules

        return SavingRules(self._model, loaded_from)

    @property
    def unsaved(self) -> Collection[str]:
        """The live tensors that `save_pretrained` leaves out, since the model computes them."""
        return getattr(self._model, "_keys_to_ignore_on_save", None) or ()


def skeleton_of(config: Config) -> Skeleton | None:
    """Build the model of a config, or return None if no installed library has it.

    Raises MismatchError if the library has the model's class, but cannot build it from this config.
    """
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
                parsed = _part_for(model_class, _parsed(config))
                return Skeleton(model_class._from_config(parsed, attn_implementation="eager"), config)
        except ImportError:
            return None
        except Exception as error:
            raise MismatchError(
                f"The config does not build a {model_class.__name__} ({type(error).__name__}: {error}). "
                "Nothing was written."
            ) from error


def class_for_task(config: Config, task: object) -> str | None:
    """Name the Transformers class that a PEFT task type stands for."""
    if task not in _TASKS or not is_installed("transformers"):
        return None
    from transformers.models.auto import modeling_auto

    name = getattr(modeling_auto, _TASKS[str(task)]).get(config.get("model_type"))
    return name if isinstance(name, str) else None


def untied(config: Config) -> Config:
    """Return the config with separate input and output embeddings.

    In some models that setting also changes the arithmetic. They keep it: the loader ties no tensors that differ.
    """
    result: Config = copy.deepcopy(config) | {"tie_word_embeddings": False}
    if isinstance(result.get("text_config"), dict):
        result["text_config"]["tie_word_embeddings"] = False
    with _quietly():
        if _transformers_class(config) is None:
            return result
        before, after = (_parsed(each).to_dict() for each in (config, result))
        # In version 4 these share their inputs' embeddings anyway, and T5 scales its outputs by the setting.
        if before.get("is_encoder_decoder") and not keeps_tied_tensors_apart():
            return config
    same = all(before[key] == after.get(key) for key in before.keys() - {"tie_word_embeddings", "text_config"})
    return result if same else config


def needs_no_vocabulary(tokenizer_class: str) -> bool:
    """Tell whether a Transformers tokenizer works on bytes or characters, so that its config is its only file."""
    if not is_installed("transformers"):
        return False
    import transformers

    try:
        found = getattr(transformers, tokenizer_class, None)
        is_base = found in (transformers.PreTrainedTokenizer, transformers.PreTrainedTokenizerBase)
        return not is_base and getattr(found, "vocab_files_names", None) == {}
    except ImportError:  # It needs a library, such as SentencePiece, that reads its vocabulary.
        return False


def _parsed(config: Config) -> Any:
    import transformers

    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(with_floats(config))


def _part_for(model_class: Any, parsed: Any) -> Any:
    """Take from a composite config the part that a class is built from, as a language model takes `text_config`."""
    kind = getattr(model_class, "config_class", None) or object
    parts = (getattr(parsed, key, None) for key in getattr(parsed, "sub_configs", ()))
    return next((each for each in (parsed, *parts) if isinstance(each, kind)), parsed)


def _transformers_class(config: Config) -> Any:
    names = config.get("architectures")
    if not (isinstance(config.get("model_type"), str) and isinstance(names, list) and names):
        return None
    if not is_installed("transformers"):
        return None
    import transformers

    known = may_be_asked() and config["model_type"] in transformers.CONFIG_MAPPING
    return getattr(transformers, str(names[0]), None) if known else None


def _diffusers_class(config: Config) -> Any:
    if not is_installed("diffusers"):
        return None
    import diffusers

    return getattr(diffusers, str(config["_class_name"]), None)


def is_installed(name: str) -> bool:
    """Tell whether a library could be imported, without importing it."""
    return importlib.util.find_spec(name) is not None


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide a library's warnings, which are about a model that is never run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
