"""Keeps a cast from the tensors that a model needs in float32, such as the bias by which a router picks experts."""

from restpoint._export.configs import with_dtype
from restpoint._export.package import Package, PackagedWeights, main_dtype
from restpoint._format.dtypes import DTYPES, DType
from restpoint._format.layouts import Layout
from restpoint._hf.config import library_of
from restpoint._hf.conventions import conventions_of
from restpoint._hf.skeleton import Config, skeleton_of
from restpoint._log import listed, log

_FLOAT32 = DTYPES["F32"]


def spare_float32(package: Package) -> None:
    """Give float32 to each tensor that would be rounded to 16 bits, and that its library would not round on loading."""
    for model in package.models:
        for weights in model.weights:
            rounded = {n: d for n, d in weights.dtypes.items() if d.size == 2 and d != weights.tensors[n].dtype}
            config = package.config_at(model.folder) if rounded else None
            if config is None or library_of(config) == Layout.MODULE:
                continue
            kept = {dtype: _kept(weights, config, dtype) for dtype in set(rounded.values())}
            if spared := [name for name, dtype in rounded.items() if name in kept[dtype]]:
                log.info(f"Kept in float32, as {model.name} keeps them: {listed(spared)}.")
                weights.dtypes |= dict.fromkeys(spared, _FLOAT32)


def _kept(weights: PackagedWeights, config: Config, dtype: DType) -> set[str]:
    conventions = conventions_of(config)
    if conventions is not None and dtype.name not in conventions.keeps_float32:
        return set()
    if skeleton := skeleton_of(with_dtype(config, dtype) if library_of(config) == Layout.TRANSFORMERS else config):
        return skeleton.kept_in_float32(weights.tensors)
    # No library has this model. If it is stored in 16 bits, the tensors that are not were left so on purpose.
    usual = main_dtype({name: (tensor.dtype, tensor.shape) for name, tensor in weights.tensors.items()})
    is_narrow = usual is not None and usual.size == 2
    return {name for name, tensor in weights.tensors.items() if is_narrow and tensor.dtype == _FLOAT32}
