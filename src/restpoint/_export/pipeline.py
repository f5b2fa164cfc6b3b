"""A Diffusers pipeline around the parts that were trained."""

from collections.abc import Mapping

from restpoint._errors import MismatchError
from restpoint._export.configs import cleaned, cleaned_file, with_dtype
from restpoint._export.folder import CONFIG, PIPELINE_INDEX, ModelFolder
from restpoint._export.model import layout_of
from restpoint._export.options import Options
from restpoint._export.package import Model, Package, Tensor, Weights, is_castable, is_weight_file
from restpoint._format.tensors import Shape
from restpoint._log import listed
from restpoint._stores import join


def model_parts(base: ModelFolder) -> dict[str, ModelFolder]:
    return {name: part for name in base.components() if (part := base.child(name)).has_weights}


def likely_parts(base: ModelFolder, name: str, shapes: Mapping[str, Shape | None]) -> list[str]:
    """The parts that these tensors are most like, whatever their prefix. Where parts are alike, the name decides."""

    def ends(tensors: Mapping[str, Shape | None]) -> dict[str, Shape | None]:
        return {"_".join(key.replace(".", "_").split("_")[-5:]): shape for key, shape in tensors.items()}

    mine = ends(shapes)
    scores = {}
    for part, folder in model_parts(base).items():
        theirs = ends({key: tensor.shape for key, tensor in folder.tensors.items()})
        shared = [key for key in mine if key in theirs or any(key.endswith(f"_{end}") for end in theirs)]
        if 2 * len(shared) > len(mine):
            scores[part] = len(shared), sum(mine[key] == theirs.get(key) for key in shared)
    best = [part for part, score in scores.items() if score == max(scores.values())]
    return [part for part in best if part == name.removesuffix("_ema").removeprefix("ema_")] or best


def find_part(base: ModelFolder, name: str, shapes: Mapping[str, Shape | None], chosen: str | None) -> str:
    parts = model_parts(base)
    likely = [chosen] if chosen else likely_parts(base, name, shapes)
    if len(likely) == 1 and likely[0] in parts:
        return likely[0]
    if chosen:
        problem = f"{base} has no model called {chosen}"
    else:
        problem = f"The tensors of {name} fit {'more than one' if likely else 'no'} part of {base}"
    raise MismatchError(f"{problem}. Nothing was written. Choose one with --component: {listed(parts, 20)}.")


def add_rest(package: Package, base: ModelFolder, options: Options) -> None:
    """Add the index, and each part that is neither in the package already nor left out."""
    index = base.config(PIPELINE_INDEX) or {}
    done = {model.folder for model in package.models}
    for name in base.components():
        part = base.child(name)
        if name in options.without or (options.no_processor and _is_processor(index[name][1])):
            index[name] = [None, None]
            index |= {f"requires_{name}": False} if f"requires_{name}" in index else {}
            continue
        if name in options.bundle and name not in options.bundle_into:  # The bundle takes this part's place.
            continue
        files = {key: blob for key, blob in part.tree().items() if not is_weight_file(key)}
        if not files or (
            CONFIG in files and not part.has_weights and not _is_processor(index[name][1]) and name not in done
        ):
            raise MismatchError(f"{base} is not a whole pipeline: it lacks the files of {name}. Nothing was written.")
        if name not in done and part.has_weights:
            _add_stock_model(package, name, part, options)
        for key, blob in files.items():
            if join(name, key) not in package.texts:
                package.add(join(name, key), cleaned_file(blob, join(name, key)))
    if not isinstance(index.get("_class_name"), str):  # The pipeline's code lies beside its index.
        for key, blob in base.files.items():
            if key.endswith(".py"):
                package.add(key, blob)
    package.add(PIPELINE_INDEX, cleaned(index, PIPELINE_INDEX))


def _is_processor(class_name: object) -> bool:
    return any(word in str(class_name) for word in ("Tokenizer", "Processor", "FeatureExtractor"))


def _add_stock_model(package: Package, name: str, part: ModelFolder, options: Options) -> None:
    """A copy of its files, where they are what the export would write; else its tensors, written anew."""
    config = part.config()
    layout = layout_of(config)
    stem = "model" if layout == "transformers" else "diffusion_pytorch_model"
    cast = options.cast_to if "quantization_config" not in (config or {}) else None
    dtypes = {key: cast for key, t in part.tensors.items() if cast and is_castable(t.dtype) and t.dtype != cast}
    files = part.weight_files
    is_plain = files.keys() & {f"{stem}.safetensors", f"{stem}.safetensors.index.json"}
    if is_plain and not dtypes and all(blob.size <= options.shard_limit for blob in files.values()):
        for key, blob in files.items():
            package.add(join(name, key), blob)
        package.models.append(Model(name, name, layout, copied=[join(name, k) for k in files if k.endswith("tensors")]))
        return
    tensors: dict[str, Tensor] = dict(part.tensors)
    weights = Weights(f"{name}/{stem}.safetensors", tensors, dtypes)
    package.models.append(Model(name, name, layout, [weights]))
    if config and layout == "transformers":
        package.add(join(name, CONFIG), cleaned(with_dtype(config, weights.main_dtype()), join(name, CONFIG)))
