"""Tokenizer and processor files: all from one place, or none."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from restpoint._errors import CheckpointError
from restpoint._export.configs import read_config
from restpoint._export.folder import ModelFolder
from restpoint._format.blobs import Blob, sniff_failed_download
from restpoint._hf.declared import needs_no_vocabulary
from restpoint._log import listed, log

_VOCABULARY = re.compile(
    r"tokenizer\.json|tekken\.json|(\w+[-_])?vocab(-\w+)?\.(json|txt)|[\w.]+\.(model|spm|tiktoken)|tokenizer\.model\.v\d+"
)
_MEDIA = re.compile(r"(preprocessor|processor)_config\.json|video_preprocessor\w*\.json")
_OTHER = re.compile(
    r"(tokenizer_config|added_tokens|special_tokens_map|normalizer|audio_tokenizer_config)\.json|merges\.txt|bpe\.codes"
    r"|chat_template[\w.-]*\.(jinja|json)"
)
_TEMPLATES = "additional_chat_templates"


def processor_files(folder: ModelFolder) -> dict[str, Blob]:
    patterns = (_VOCABULARY, _MEDIA, _OTHER)
    files = {name: blob for name, blob in folder.files.items() if any(p.fullmatch(name) for p in patterns)}
    if _TEMPLATES in folder.folders:
        files |= {f"{_TEMPLATES}/{name}": blob for name, blob in folder.child(_TEMPLATES).files.items()}
    return files


def has_media_processor(names: Iterable[str]) -> bool:
    return any(map(_MEDIA.fullmatch, names))


class Needs(NamedTuple):
    """What a model's processor must be able to do."""

    text: bool = False
    media: bool = False
    """Images or sound."""


def choose_processor(
    sources: Sequence[tuple[str, Callable[[], ModelFolder | None]]], needs: Needs | None
) -> tuple[str, ModelFolder] | None:
    """The first source with a whole processor. With no `needs`, the export can do without one."""
    required = needs is not None
    partial: list[str] = []
    faults: list[str] = []
    for name, find in sources:
        if (folder := find()) is None:
            continue
        files = processor_files(folder)
        if not (fault := _fault(files, needs or Needs())):
            if partial:
                log.warning(f"All processor files come from {name}, since {'; '.join(partial)}.")
            return name, folder
        faults.append(f"{name} ({folder}) {fault}")
        partial += faults[-1:] if files else []
        if name == "--processor":  # What was asked for by name is never replaced by something else.
            required = True
            break
    if required:
        raise CheckpointError(
            f"The export would not load by itself: {'; '.join(faults) or 'there is no tokenizer or processor'}. "
            "Nothing was written. Name a source with --processor, or export without one with --no-processor."
        )
    return None


def _fault(files: Mapping[str, Blob], needs: Needs) -> str | None:
    if not files:
        return "has no tokenizer or processor files"
    has_media = has_media_processor(files)
    has_words = any(map(_VOCABULARY.fullmatch, files))
    if not has_words and "tokenizer_config.json" in files:
        has_words = needs_no_vocabulary(str(read_config(files["tokenizer_config.json"]).get("tokenizer_class")))
    if not has_words and (needs.text or not has_media or "tokenizer_config.json" in files):
        return f"has {listed(files)}, but no vocabulary"
    if needs.media and not has_media:
        return "has a tokenizer, but no image processor or feature extractor, which this model needs"
    for name, blob in files.items():
        if _VOCABULARY.fullmatch(name) and (cause := sniff_failed_download(blob.read(0, min(blob.size, 256)))):
            return f"has a {name} that {cause}"
    return None
