"""The request that a smoke test's child process gets, and the findings that it returns."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from restpoint._export.library.recipe import CannotLoadError, Recipe
from restpoint._log import listed, option

SAME_OUTPUTS = "same outputs"


class ModelPair(msgspec.Struct):
    """One model of an export and its source, or the `obstacle` to loading them."""

    component: str
    """Its name in a pipeline."""
    source: Recipe | None = None
    export: Recipe | None = None
    dtype: str = "float32"
    """The coarsest dtype to which the export may have rounded a weight."""
    parameters: int = 0
    obstacle: str = ""


@dataclass(frozen=True)
class SmokeRequest:
    """What to run, and how. `samples` is the folder for the text or image that the model makes."""

    folder: str
    samples: str
    base: str | None = None
    device: str | None = None
    trust_remote_code: bool = False
    base_option: str = option("base")
    trust_option: str = option("trust_remote_code", True)
    """These two options as the caller spells them, for messages."""
    unused: dict[str, list[str]] = field(default_factory=dict)
    """By model's folder, the tensors that ship although its class does not load them."""
    comparisons: list[ModelPair] = field(default_factory=list)

    def chosen_device(self) -> Any:
        import torch

        try:
            return torch.empty(0, device=self.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError) as error:
            raise CannotLoadError(f"the device {self.device} cannot be used: {_first_line(error)}") from error

    def need_trust(self) -> None:
        if not self.trust_remote_code:
            raise CannotLoadError(f"the model has code of its own, which runs only with {self.trust_option}")


@dataclass
class SmokeFindings:
    """The checks so far, each as name, outcome and detail, and the model's sample output."""

    samples: Path
    checks: list[tuple[str, str, str]] = field(default_factory=list)
    sample: str | None = None
    sample_path: str | None = None
    calls: dict[str, list[Any]] = field(default_factory=dict)
    """By component, the inputs that its model got in the test, which a comparison gives it again."""

    def add(self, name: str, outcome: str, detail: str) -> None:
        self.checks.append((name, outcome, detail))

    def judge(self, name: str, fault: str | None, detail: str) -> None:
        self.add(name, "failed" if fault else "passed", fault or detail)

    def add_text(self, text: str) -> None:
        self.sample = text if self.sample is None else f"{self.sample}\n{text}"
        self.sample_path = str(self.samples / "sample.txt")
        Path(self.sample_path).write_text(self.sample + "\n", "utf-8")

    @contextmanager
    def attempt(self, name: str, *, sure: bool = True, context: str = "") -> Iterator[None]:
        """Record an error in the block as a failed check, whose detail starts with `context`.

        It is "not checked" instead if a library or memory was lacking, or if we are not `sure` of the model's input.
        """
        start = f"{context}: " if context else ""
        try:
            yield
        except CannotLoadError as error:
            self.add(name, "not checked", f"{start}{error}")
        except Exception as error:
            ours = isinstance(error, ImportError | MemoryError) or type(error).__name__ == "OutOfMemoryError"
            ours = ours or any(text in str(error) for text in ("can't allocate memory", "\" not implemented for '"))
            outcome = "failed" if sure and not ours else "not checked"
            self.add(name, outcome, f"{start}{type(error).__name__}: {_first_line(error)}")

    @property
    def failed(self) -> bool:
        return any(outcome == "failed" for _, outcome, _ in self.checks)


def loading_fault(info: Mapping[str, Iterable[Any]], unused: Collection[str] = ()) -> str | None:
    """Describe the missing, unexpected and misshapen tensors in a library's loading info, if it has any.

    Those that are known to be `unused` may be unexpected.
    """
    kinds = {"missing_keys": "missing", "unexpected_keys": "unexpected", "mismatched_keys": "of the wrong shape"}
    faults = []
    for key, kind in kinds.items():
        names = {item if isinstance(item, str) else item[0] for item in info.get(key, ())}
        if names := names.difference(unused if key == "unexpected_keys" else ()):
            faults.append(f"tensors {kind}: {listed(sorted(names))}")
    return "; ".join(faults) or None


def picture(size: int) -> Any:
    """Draw a red disc on a blue and green gradient."""
    from PIL import Image

    y, x = np.mgrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    pixels = np.stack([0.2 * x, 0.3 + 0.6 * y, 0.9 - 0.6 * y], axis=-1)
    pixels[(x - 0.5) ** 2 + (y - 0.5) ** 2 < 0.09] = (0.9, 0.1, 0.1)
    return Image.fromarray((pixels * 255).astype(np.uint8))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:500]
