"""Recognises the files and folders beside a model that must not ship with it. Whatever is not recognised ships."""

import re
from collections.abc import Mapping

from restpoint._errors import DamagedError
from restpoint._export.configs import holds_location, holds_secret
from restpoint._export.folder import ModelFolder
from restpoint._export.left_out import Reason
from restpoint._export.package import is_weight_file
from restpoint._foreign.contents import entries_of
from restpoint._foreign.pickle.torchfile import is_torch_file
from restpoint._format.computed import AnyTensor
from restpoint._format.manifest import MANIFEST
from restpoint._format.tensorfile import nbytes
from restpoint._stores import HubStore

TEXT_LIMIT = 1 << 20
"""A file up to this size is searched for secrets."""

_TRAINING_FILE = re.compile(
    r"(optim(izer)?|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict|custom_checkpoint)(_\d+)?"
    r"\.(pt|pth|bin|pkl|safetensors)"
    r"|train(er|ing)?_(state|args|config|log|params)\.\w+|(ds|fsdp)_config\w*\.json|zero_to_(fp32|torch)\.py"
    r"|latest(_checkpoint(ed_iteration)?\.txt)?"
    r"|(all|train|eval|test|predict)_results\.json|(metrics|logging)\.(jsonl|csv)|hparams\.yaml|.+\.log|nohup\.out"
    r"|events\.out\.tfevents.*|checkpoint.*\.(pt|pth|tar)|.+\.distcp|(extra_state|rank_local)\..+"
)
_TRAINING_FOLDER = re.compile(
    r"(tmp-)?checkpoints?([-_]\d.*)?|(global_step|iter_|epoch_|step_)\d.*"
    r"|runs|logs|eval|wandb|mlruns|lightning_logs|tensorboard|rank_local"
)
_TRAINING_SIGNS = {"trainer_state.json", "random_states_0.pkl", "optimizer.pt", ".metadata"}
_WEIGHT_COPY = re.compile(
    r"((diffusion_)?(pytorch_)?model|consolidated|open_clip_(pytorch_)?model)([.-][\w.-]+)?"
    r"\.(safetensors|bin|pt|pth|ckpt)(\.index(\.[\w-]+)?\.json)?"
)
_OTHER_RUNTIME = re.compile(
    r".+\.(h5|msgpack|ot|onnx|onnx[._]data|tflite|gguf|mlmodel|mlpackage|nemo)(\.index\.json)?"
    r"|openvino_\w+\.(xml|bin)|onnx|openvino|coreml|metal|original"
)
_ADAPTER_FILE = re.compile(r"adapter_config\.json|adapter_model\.\w+")
_CREDENTIALS = re.compile(
    r"(hf_)?token(\.txt)?|(credentials?|secrets?)(\.\w+)?|.+\.(pem|key|secret|env)|id_(rsa|ed25519)", re.IGNORECASE
)
_COPY_SHARE = 0.4
"""A copy of a float32 model in half precision has half its size."""


def why_not_file(folder: ModelFolder, name: str, model: Mapping[str, AnyTensor]) -> Reason | None:
    """Say why a file must not ship, if there is a reason. `model` has the weights that lie beside it."""
    size = folder.blob(name).size
    if _TRAINING_FILE.fullmatch(name):
        return Reason.TRAINING_STATE
    if _OTHER_RUNTIME.fullmatch(name) or (model and _WEIGHT_COPY.fullmatch(name)):
        return Reason.OTHER_FORMAT
    if _CREDENTIALS.fullmatch(name):
        return Reason.PRIVATE
    if is_weight_file(name):
        if _holds_training_state(folder, name):
            return Reason.TRAINING_STATE
        model_bytes = sum(nbytes((tensor.dtype, tensor.shape)) for tensor in {*model.values()})
        return Reason.LIKELY_COPY if model and (name.endswith(".ckpt") or size >= _COPY_SHARE * model_bytes) else None
    # A config loses its secrets instead.
    if size <= TEXT_LIMIT and not name.endswith("config.json"):
        text = folder.blob(name).read().decode(errors="replace")
        if holds_secret(text) or (is_model_card(name) and holds_location(text)):
            return Reason.PRIVATE
    return None


def why_not_folder(folder: ModelFolder, name: str) -> Reason | None:
    """Say why the whole sub-folder `name` must not ship, if there is a reason."""
    files = folder.list(name).files
    if name == "__pycache__":
        return Reason.HIDDEN
    if _TRAINING_FOLDER.fullmatch(name) or files.keys() & _TRAINING_SIGNS:
        return Reason.TRAINING_STATE
    if MANIFEST in files:
        return Reason.OTHER_WEIGHTS
    if _OTHER_RUNTIME.fullmatch(name):
        return Reason.OTHER_FORMAT
    if any(map(_OTHER_RUNTIME.fullmatch, files)) and not folder.child(name).has_weights:
        return Reason.OTHER_FORMAT
    return Reason.PRIVATE if _CREDENTIALS.fullmatch(name) else None


def is_model_card(name: str) -> bool:
    """Tell whether a file is the page that the Hub shows for a model."""
    return name.lower() == "readme.md"


def is_adapter_file(name: str) -> bool:
    """Tell whether a file makes `from_pretrained` add an adapter to the model that it loads from that folder."""
    return bool(_ADAPTER_FILE.fullmatch(name))


def _holds_training_state(folder: ModelFolder, name: str) -> bool:
    """Look for an optimizer or a scheduler in a file of torch.save. One on the Hub is not downloaded for this."""
    if isinstance(folder.store, HubStore) or not is_torch_file(folder.head(name)):
        return False
    try:
        entries = entries_of(folder.torch_file(name).value)
    except DamagedError:  # Another program's format, which ships like any unknown file.
        return False
    return any(entry.role in ("optimizer", "scheduler", "scaler") for entry in entries)
