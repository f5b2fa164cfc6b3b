"""Adds the tokenizer and processor files to an export. They all come from one place, so that they agree."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from restpoint._enums import StrEnum
from restpoint._errors import CheckpointError
from restpoint._export.configs import cleaned_file, read_config
from restpoint._export.folder import ModelFolder, open_folder
from restpoint._export.options import ExportOptions
from restpoint._export.package import Package
from restpoint._export.provenance import Origin, origin_of
from restpoint._export.source import ExportSource
from restpoint._format.blobs import Blob, sniff_failed_download
from restpoint._hf.skeleton import needs_no_vocabulary
from restpoint._log import listed, log, option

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
    """List the tokenizer and processor files in a folder."""
    files = {name: blob for name, blob in folder.files.items() if is_processor_file(name)}
    if _TEMPLATES in folder.folders:
        files |= {f"{_TEMPLATES}/{name}": blob for name, blob in folder.child(_TEMPLATES).files.items()}
    return files


def is_processor_file(name: str) -> bool:
    """Tell from its name whether a file or a folder is a part of a tokenizer or a processor."""
    return name == _TEMPLATES or any(pattern.fullmatch(name) for pattern in (_VOCABULARY, _MEDIA, _OTHER))


def has_media_processor(names: Iterable[str]) -> bool:
    """Tell whether these file names include the config of an image, video or audio processor."""
    return any(map(_MEDIA.fullmatch, names))


class ProcessorNeeds(NamedTuple):
    """The kinds of input that a model's processor must handle."""

    text: bool = False
    media: bool = False
    """Images or sound."""


class ProcessorSource(StrEnum):
    """The places that a processor can come from, in order of preference. Each value is what the provenance says."""

    CHECKPOINT = "the checkpoint"
    OPTION = "--processor"
    BASE = "the base"

    @property
    def label(self) -> str:
        """The name of the place in a message."""
        return option("processor") if self is ProcessorSource.OPTION else self.value


class ChosenProcessor(NamedTuple):
    """The folder from which an export takes all its tokenizer and processor files."""

    source: ProcessorSource
    folder: ModelFolder

    @property
    def origin(self) -> Origin:
        origin: Origin = {"from": self.source.value}
        return origin | origin_of(self.folder.store, bundled=True)


def add_processor(
    package: Package,
    source: ExportSource,
    base: ModelFolder | None,
    needs: ProcessorNeeds | None,
    options: ExportOptions,
) -> ChosenProcessor | None:
    """Add the files of the first complete processor. With no `needs`, the export can do without one."""
    if options["no_processor"]:
        return None
    if (chosen := _choose(_candidates(source, base, options), needs)) is None:
        return None
    if chosen.source is ProcessorSource.CHECKPOINT and options["processor"] is not None:
        log.warning(f"{option('processor')} is not used: the checkpoint has the processor that it was trained with.")
    for key, blob in processor_files(chosen.folder).items():
        package.add(key, cleaned_file(blob, key))
    return chosen


def _candidates(source: ExportSource, base: ModelFolder | None, options: ExportOptions) -> Iterator[ChosenProcessor]:
    """Yield the places to try. Each is opened only when its turn comes, since that may mean a download."""
    if own := source.processor_folders():
        yield ChosenProcessor(ProcessorSource.CHECKPOINT, next(filter(processor_files, own), own[0]))
    if options["processor"] is not None:
        yield ChosenProcessor(ProcessorSource.OPTION, open_folder(options["processor"]))
    elif base is not None:  # What was asked for by name is never replaced with something else.
        yield ChosenProcessor(ProcessorSource.BASE, base)


def _choose(candidates: Iterable[ChosenProcessor], needs: ProcessorNeeds | None) -> ChosenProcessor | None:
    required = needs is not None
    incomplete: list[str] = []
    faults: list[str] = []
    for candidate in candidates:
        files = processor_files(candidate.folder)
        if not (fault := _fault(files, needs or ProcessorNeeds())):
            if incomplete:
                log.warning(f"All processor files come from {candidate.source.label}, since {'; '.join(incomplete)}.")
            return candidate
        faults.append(f"{candidate.source.label} ({candidate.folder}) {fault}")
        incomplete += faults[-1:] if files else []
        required |= candidate.source is ProcessorSource.OPTION
    if required:
        raise CheckpointError(
            f"The export would not load by itself: {'; '.join(faults) or 'there is no tokenizer or processor'}. "
            f"Nothing was written. Name a source with {option('processor')}, "
            f"or export without one with {option('no_processor', True)}."
        )
    return None


def _fault(files: Mapping[str, Blob], needs: ProcessorNeeds) -> str | None:
    """Say why these files are not a complete processor, if they are not."""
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
