"""The request that a smoke test's child process gets, and the findings that it returns."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from restpoint._log import listed, option


class CannotCheckError(Exception):
    """The smoke test cannot run this model. The outcome is "not checked", since the model may be sound."""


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

    def chosen_device(self) -> Any:
        import torch

        try:
            return torch.empty(0, device=self.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
        except (RuntimeError, AssertionError) as error:
            raise CannotCheckError(f"the device {self.device} cannot be used: {_first_line(error)}") from error

    def need_trust(self) -> None:
        if not self.trust_remote_code:
            raise CannotCheckError(f"the model has code of its own, which runs only with {self.trust_option}")


@dataclass
class SmokeFindings:
    """The checks so far, each as name, outcome and detail, and the model's sample output."""

    samples: Path
    checks: list[tuple[str, str, str]] = field(default_factory=list)
    sample: str | None = None
    sample_path: str | None = None

    def add(self, name: str, outcome: str, detail: str) -> None:
        self.checks.append((name, outcome, detail))

    def judge(self, name: str, fault: str | None, detail: str) -> None:
        self.add(name, "failed" if fault else "passed", fault or detail)

    def add_text(self, text: str) -> None:
        self.sample = text if self.sample is None else f"{self.sample}\n{text}"
        self.sample_path = str(self.samples / "sample.txt")
        Path(self.sample_path).write_text(self.sample + "\n", "utf-8")

    @contextmanager
    def attempt(self, name: str, *, sure: bool = True) -> Iterator[None]:
        """Record an error in the block as a failed check.

        It is "not checked" instead if a library or memory was lacking, or if we are not `sure` of the model's input.
        """
        try:
            yield
        except CannotCheckError as error:
            self.add(name, "not checked", str(error))
        except Exception as error:
            ours = isinstance(error, ImportError | MemoryError) or type(error).__name__ == "OutOfMemoryError"
            ours = ours or any(text in str(error) for text in ("can't allocate memory", "\" not implemented for '"))
            outcome = "failed" if sure and not ours else "not checked"
            self.add(name, outcome, f"{type(error).__name__}: {_first_line(error)}")


def loading_fault(info: Mapping[str, Iterable[Any]]) -> str | None:
    """Describe the missing, unexpected and misshapen tensors in a library's loading info, if it has any."""
    kinds = {"missing_keys": "missing", "unexpected_keys": "unexpected", "mismatched_keys": "of the wrong shape"}
    faults = []
    for key, kind in kinds.items():
        if names := sorted(item if isinstance(item, str) else item[0] for item in info.get(key, ())):
            faults.append(f"tensors {kind}: {listed(names)}")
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
