"""Exports the state dict of a sentence-transformers model in the layout that its library loads."""

import dataclasses

from restpoint._adapters.names import PEFT_PREFIX, peft_spelling
from restpoint._errors import DamagedError
from restpoint._export.folder import folder_of, open_folder
from restpoint._export.options import ExportOptions
from restpoint._export.select import below
from restpoint._export.source import ExportSource
from restpoint._format.blobs import is_safe_key
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.renaming import renamed
from restpoint._hf.sentence_encoders import FILES_FOLDER, LORA, MODULES, encoder_parts, may_be_encoder
from restpoint._hf.skeleton import Config
from restpoint._log import log, option
from restpoint._stores import join


def split_sentence_encoder(source: ExportSource, options: ExportOptions) -> ExportSource:
    """Split the state dict of a sentence-transformers model into its Transformers model and its further modules.

    The list of modules is the checkpoint's own, or else that of the base that was given.
    """
    entry, home = source.entry, source.home
    if entry.layout != Layout.MODULE or not may_be_encoder(entry.tensors):
        return source
    if home is not None and MODULES in folder_of(source.reader, join(home, FILES_FOLDER)).files:
        folder = folder_of(source.reader, home := join(home, FILES_FOLDER))
    elif options["base"] is not None and not options["rename"]:
        folder = open_folder(options["base"], options["revision"])
    else:
        return source
    parts = encoder_parts(entry.tensors, folder.files[MODULES].json()) if MODULES in folder.files else None
    if parts is None:
        return source
    if unsafe := [path for path in parts.folders.values() if not is_safe_key(path)]:
        raise DamagedError(f"{folder.files[MODULES]} names the folder {unsafe[0]!r}, which leads out of the model's.")
    if home == source.home:
        log.warning(
            f"The checkpoint does not record the pooling or the prompts of this sentence encoder, so those of "
            f"{option('base')} are exported. If the script changed them, edit them in the export."
        )
    tensors = below(entry.tensors, parts.prefix)
    entry = dataclasses.replace(entry, tensors=tensors, details=entry.details | {"prefix": parts.prefix})
    if LORA in entry.details and home != source.home:
        entry = _as_lora(entry, folder.config())
    modules = {path: below(source.entry.tensors, prefix) for prefix, path in parts.folders.items()}
    return source._replace(choice=source.choice._replace(entry=entry), home=home, encoder_modules=modules)


def _as_lora(entry: StoredEntry, config: Config | None) -> StoredEntry:
    """Make a PEFT adapter of the LoRA in an encoder's Transformers model, with whatever else was trained there."""
    record = entry.details[LORA]
    trained = {*record["trained"]}

    def in_file(name: str) -> str | None:
        parts = name.split(".")
        if record["name"] not in parts and name not in trained:
            return None
        return PEFT_PREFIX + peft_spelling(".".join(p for p in parts if p not in (record["name"], "modules_to_save")))

    details = {"config": record["config"], "model_config": config, "base": entry.details.get("base")}
    tensors = renamed(entry.tensors, in_file, entry.name)
    return dataclasses.replace(entry, tensors=tensors, layout=Layout.PEFT, details=details)
