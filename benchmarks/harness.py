"""What the benchmarks share: interleaved rounds, medians, scratch space and tables."""

import ctypes
import logging
import mmap
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

Figures = dict[str, float]
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))
MANY_ROUNDS = 2 * ROUNDS + 1
"""For short cases that lie close together."""

# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def interleave(cases: Mapping[str, Callable[[], Figures]], rounds: int = ROUNDS, warmup: int = 1) -> dict[str, Figures]:
    """Each case's median figures. Every round runs every case, in a new order, so that noise falls on all alike."""
    samples: dict[str, list[Figures]] = {name: [] for name in cases}
    order = random.Random(0)
    for number in range(warmup + rounds):
        for name in order.sample(list(cases), len(cases)):
            figures = cases[name]()
            if number >= warmup:
                samples[name].append(figures)
    return {
        name: {key: statistics.median(row[key] for row in rows) for key in rows[0]} for name, rows in samples.items()
    }


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder on the disk to measure: under $BENCH_DIR, or else the temporary folder."""
    with tempfile.TemporaryDirectory(prefix="restpoint-bench-", dir=os.environ.get("BENCH_DIR")) as folder:
        yield Path(folder)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def whole_process(command: Sequence[object], exits: Sequence[int] = (0,)) -> Figures:
    done = subprocess.run([sys.executable, "-c", _MEASURE, *map(str, command)], capture_output=True, text=True)
    if done.returncode not in exits:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stderr}")
    seconds, peak = map(float, done.stdout.split())
    return {"seconds": seconds, "peak MB": peak}


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())


def evict(path: Path) -> None:
    """Drop a file or folder from the page cache, so that the next read is cold."""
    for file in files_in(path):
        with file.open("rb") as handle:
            os.fsync(handle.fileno())
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ready_free_memory(size: int = 2 << 30) -> None:
    """Touch and free this much. A virtual machine may hand free pages to its host, and getting them back is slow.

    That would fall on whatever goes through the page cache, which is the peers.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as a GPU's allocator does. Else a CPU step's time is mostly page faults."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def table(title: str, rows: Mapping[str, Figures]) -> None:
    """Print a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    print(f"\n### {title}\n\n| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, row in rows.items():
        cells = [
            (f"{row[key]:,.0f}" if row[key] >= 100 else f"{row[key]:.3g}") if key in row else "" for key in columns
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def ratio(label: str, ours: float, theirs: float, goal: float) -> None:
    """Print a ratio beside the most that it should be."""
    print(
        f"- {label}: {ours / theirs:.3g}x (goal {goal:g}x: {'met' if ours <= goal * theirs else 'missed'})", flush=True
    )


def quiet() -> None:
    """Keep the libraries' remarks out of the tables."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def memory_of(work: Callable[[], object]) -> float:
    """How far this process's resident memory peaks above where it stood, in MB."""

    def field(name: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")
    before = field("VmRSS")
    work()
    return field("VmHWM") - before
