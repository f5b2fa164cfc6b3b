"""`restpoint.follow`: how soon another process sees a local checkpoint, and how often a follower asks a bucket."""

import multiprocessing
import os
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import restpoint
from benchmarks import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.minio import Minio, use_environment
from support.proxy import Proxy

SAVES = 30
MINUTES = 2


def new_run(location: object) -> "restpoint.Run":
    import torch

    return restpoint.Run(location, {"model": torch.nn.Linear(4, 4)}, progress=False, signals=False)


def times_seen(location: Path) -> dict[int, float]:
    harness.quiet()
    return {checkpoint.step: time.monotonic() for checkpoint in restpoint.follow(location, timeout=3)}


def delays(location: Path) -> list[float]:
    """Give the seconds from the call of each tiny save until a follower in another process has that checkpoint."""
    called, pauses = {}, random.Random(0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, new_run(location) as run:
        seen = pool.submit(times_seen, location)
        while not any(location.glob(".restpoint/protection/hold-*")) and not seen.done():
            time.sleep(0.05)
        for _ in range(SAVES):
            time.sleep(pauses.uniform(0.3, 0.7))
            run.advance()
            called[run.step] = time.monotonic()
            run.save()
        return [seen.result()[step] - start for step, start in called.items()]


def requests_by_minute(folder: Path) -> dict[str, harness.Figures]:
    """Count the requests of a follower that waits for the next checkpoint."""
    environment, arrivals = dict(os.environ), []
    with Minio(folder) as minio, Proxy(minio.port) as proxy:
        use_environment(proxy.environment)
        with new_run(url := minio.url()) as run:
            run.advance()
            run.save()  # The save on leaving the block would be a finished one, and end the follower.
        follower = restpoint.follow(url, timeout=60 * MINUTES)
        next(follower)
        start = time.monotonic()

        def counting(request: object, forward: object) -> object:
            kind = "listings" if "list-type" in request.path else "reads" if request.method == "GET" else "writes"
            arrivals.append((int(time.monotonic() - start) // 60, "reads" if request.method == "HEAD" else kind))
            return forward()

        proxy.rule = counting
        next(follower, None)
    use_environment(environment)
    counts = Counter(arrivals)
    kinds = ("listings", "reads", "writes")
    return {f"minute {n + 1}": {kind: counts[n, kind] for kind in kinds} for n in range(MINUTES)}


def main() -> None:
    harness.quiet()
    with harness.scratch() as folder:
        found = delays(folder / "run")
    row = {"median s": statistics.median(found), "longest s": max(found)}
    harness.table(f"From the call of a tiny save until a follower has it, over {SAVES} saves", {"a folder": row})
    harness.ratio("the longest, to a second", max(found), 1, 1)
    with harness.scratch() as folder:
        harness.table("The requests of a follower to MinIO, after its last checkpoint", requests_by_minute(folder))


if __name__ == "__main__":
    main()
