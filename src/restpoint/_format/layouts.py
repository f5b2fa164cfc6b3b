"""The layouts in which a set of weights can be stored, and the traits of each.

A manifest may name a layout that a newer release added. So an entry keeps its layout as a plain string, and
`traits_of` answers for any string.
"""

from typing import NamedTuple

from restpoint._enums import StrEnum


class Layout(StrEnum):
    """The layouts that this release knows. Each value is what the manifest and `--json` say."""

    MODULE = "module"
    TRANSFORMERS = "transformers"
    DIFFUSERS = "diffusers"
    PEFT = "peft"
    DIFFUSERS_LORA = "diffusers-lora"
    LYCORIS = "lycoris"
    TRAINABLE = "trainable"
    HEAD = "head"

    __repr__ = str.__repr__  # Users meet a layout as `Checkpoint.kind`, which is a plain string to them.


class LayoutTraits(NamedTuple):
    """What a layout holds. An unknown layout has none of the traits."""

    description: str = "weights of an unknown layout"
    """How messages call such weights. An adapter can be restored from any layout with the same description."""
    file: str = ""
    """The file from which the layout's library loads the weights. LyCORIS names it after the algorithm."""
    whole_model: bool = False
    """Whether it holds every tensor of a model, under the model's own names."""
    adapter: bool = False
    """Whether it holds an adapter library's tensors, under the names of that library's file."""
    trained_subset: bool = False
    """Whether it holds only the trained tensors of a model, under the model's own names."""

    @property
    def needs_base(self) -> bool:
        """Whether the weights make a model only together with the frozen base that they were trained on."""
        return self.adapter or self.trained_subset


_WHOLE, _PEFT, _SUBSET = "a whole model", "a PEFT adapter", "trainable(...)"
_TRAITS: dict[str, LayoutTraits] = {
    Layout.MODULE: LayoutTraits(_WHOLE, "model.safetensors", whole_model=True),
    Layout.TRANSFORMERS: LayoutTraits(_WHOLE, "model.safetensors", whole_model=True),
    Layout.DIFFUSERS: LayoutTraits(_WHOLE, "diffusion_pytorch_model.safetensors", whole_model=True),
    Layout.PEFT: LayoutTraits(_PEFT, "adapter_model.safetensors", adapter=True),
    Layout.DIFFUSERS_LORA: LayoutTraits(_PEFT, "pytorch_lora_weights.safetensors", adapter=True),
    Layout.LYCORIS: LayoutTraits("a LyCORIS network", adapter=True),
    # Not model.safetensors: from_pretrained would load that, and fill the rest with random numbers.
    Layout.TRAINABLE: LayoutTraits(_SUBSET, "trainable.safetensors", trained_subset=True),
    Layout.HEAD: LayoutTraits(_SUBSET, "trainable.safetensors", trained_subset=True),
}


def traits_of(layout: str) -> LayoutTraits:
    """Look up a layout's traits. Entries that are not weights have the layout "", which counts as unknown."""
    return _TRAITS.get(layout, LayoutTraits())
