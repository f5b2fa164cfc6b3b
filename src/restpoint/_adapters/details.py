"""The schema of what an entry records beside its tensors, where those need a base."""

from typing import Any

import msgspec

from restpoint._errors import DamagedError
from restpoint._format.reader import StoredEntry

Settings = dict[str, Any]
"""An adapter's configuration, as its library writes it."""


class AdapterDetails(msgspec.Struct, kw_only=True):
    """The typed form of `StoredEntry.details`. A field that is None is absent from the JSON."""

    model_class: str | None = msgspec.field(default=None, name="class")
    """The name of the base's class."""
    model_config: dict[str, Any] | None = None
    """The config.json of the live Transformers or Diffusers model. As a file, it would pass for a whole model's."""
    generation_config: dict[str, Any] | None = None
    """The generation_config.json of the live model, if it generates."""
    adapter: str | None = None
    """The main adapter's name."""
    config: Settings | None = None
    """The main adapter's settings."""
    adapters: dict[str, Settings | None] | None = None
    """The settings of each further adapter, by name."""
    transposed: list[str] | None = None
    """The adapted modules that store inputs by outputs. PEFT's one setting for this cannot describe a mixed model."""
    parameters: dict[str, str] | None = None
    """The parameter that each of PEFT's `target_parameters` layers adapts. Several of one module are nested."""
    base: dict[str, Any] | None = None
    """A `BaseRecord`. It has a row for each frozen tensor, so only `recorded_base` decodes it."""
    joined: list[str] | None = None
    """The base's tensors that this checkpoint holds, but some earlier checkpoint of the run does not."""
    unchanged: list[str] | None = None
    """The saved parameters that the run has not changed. None if no optimizer step was observed."""

    def settings_of(self, folder: str) -> Settings | None:
        """Return the settings of the adapter in this sub-folder; "" is the main adapter's."""
        return (self.adapters or {}).get(folder) if folder else self.config

    def to_json(self) -> dict[str, Any]:
        """Return the details as the manifest holds them."""
        # msgspec.to_builtins would copy the whole record of the base, within the stall of each save.
        fields = zip(self.__struct_encode_fields__, msgspec.structs.astuple(self), strict=True)
        return {key: value for key, value in fields if value is not None}


def details_of(entry: StoredEntry) -> AdapterDetails:
    """Decode an entry's details. Keys that the schema lacks, such as a newer release's, stay in `entry.details`."""
    try:
        return msgspec.convert(entry.details, AdapterDetails)
    except msgspec.ValidationError as error:
        raise DamagedError(f"The record of the adapter or head {entry.name} is not valid ({error}).") from None
