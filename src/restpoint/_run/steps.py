"""The iterable that `Run.steps` returns."""

from collections.abc import Callable, Iterator


class Steps:
    """Gives each `for` statement a generator that nothing else holds, so that leaving the loop closes it at once."""

    def __init__(self, generate: Callable[[], Iterator[int]], remaining: Callable[[], int]) -> None:
        self._generate = generate
        self._remaining = remaining
        self._manual: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        manual, self._manual = self._manual, None
        return manual or self._generate()

    def __next__(self) -> int:
        self._manual = self._manual or self._generate()
        return next(self._manual)

    def __len__(self) -> int:
        return self._remaining()
