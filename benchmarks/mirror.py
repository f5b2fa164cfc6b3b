"""What a mirror on a real S3 server costs a run's saves, and how fast it uploads."""

import itertools
import multiprocessing
import os
import shutil
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from obstore.store import S3Store

import restpoint
from benchmarks import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.minio import Minio, s3_environment, use_environment
from support.proxy import Proxy

LAYERS, WIDTH = 32, 2048
PART = 16 << 20
SAVES, PAUSE = 5, 0.3
SPAWN = multiprocessing.get_context("spawn")


def new_state() -> dict:
    return {"model": torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))}


def throttle(port: int, rate, endpoints) -> None:
    """In a process of its own: pass requests on at `rate` bytes a second, or at once while that is 0."""
    line = threading.Lock()

    def rule(request, forward):
        with line:
            time.sleep(len(request.body) / rate.value if rate.value else 0)
        proxy.requests.clear()
        return forward()

    with Proxy(port) as proxy:
        proxy.rule = rule
        endpoints.put(proxy.endpoint)
        threading.Event().wait()


def saves(folder: Path, state: dict, mirror: str | None, before_exit=lambda: None) -> harness.Figures:
    """Save several times, so soon after each other that an upload is under way at each save but the first."""
    stalls, durables = [], []
    with restpoint.Run(folder, state, keep=1, mirror=mirror, progress=False, signals=False) as run:
        for _ in range(1 + SAVES):
            time.sleep(PAUSE)
            run.advance()
            start = time.perf_counter()
            run.save()
            stalls.append(time.perf_counter() - start)
            run.wait()
            durables.append(time.perf_counter() - start)
        before_exit()
    shutil.rmtree(folder)
    return {"stall s": statistics.median(stalls[1:]), "durable s": statistics.median(durables[1:])}


def upload(folder: Path, state: dict, mirror: str) -> harness.Figures:
    """Time one upload, from the local commit until the run has left its mirror."""
    harness.ready_free_memory(3 << 30)  # MinIO takes twice as long if its page cache gets new pages.
    with restpoint.Run(folder, state, mirror=mirror, progress=False, signals=False) as run:
        run.save()
        run.wait()
        start = time.perf_counter()
    seconds = time.perf_counter() - start
    shutil.rmtree(folder)
    return {"seconds": seconds}


def peak_memory(folder: Path, mirror: str | None) -> float:
    harness.quiet()
    state = new_state()
    return harness.memory_of(lambda: saves(folder, state, mirror))


def main() -> None:
    harness.quiet()
    state = new_state()
    flat = torch.cat([weight.detach().flatten() for weight in state["model"].parameters()]).view(torch.uint8).numpy()
    rounds, environment = harness.ROUNDS, dict(os.environ)
    with harness.scratch() as folder, Minio(folder) as minio:
        use_environment(minio.environment)
        bare, names, local = (
            S3Store(minio.bucket, client_options={"allow_http": True}),
            itertools.count(),
            folder / "run",
        )

        def put_bare() -> harness.Figures:
            key = f"bare-{next(names)}"
            harness.ready_free_memory(3 << 30)
            return {"seconds": harness.timed(lambda: bare.put(key, flat, chunk_size=PART, max_concurrency=8))}

        up = harness.interleave({"mirror": lambda: upload(local, state, minio.url()), "bare obstore": put_bare}, rounds)
        # A real bucket takes none of our cores. Beside the saves, this one gets only what is left of them.
        for thread in psutil.Process(minio.pid).threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
        rate, endpoints = SPAWN.Value("d", 0), SPAWN.Queue()
        proxy = SPAWN.Process(target=throttle, args=(minio.port, rate, endpoints), daemon=True)
        proxy.start()
        slow = s3_environment(endpoints.get())

        def throttled() -> harness.Figures:
            use_environment(slow)
            rate.value = flat.nbytes / up["bare obstore"]["seconds"] / 10
            figures = saves(local, state, minio.url(), lambda: setattr(rate, "value", 0))
            use_environment(minio.environment)
            return figures

        cases = {"no mirror": lambda: saves(local, state, None), "mirror": lambda: saves(local, state, minio.url())}
        rows = harness.interleave(cases | {"mirror, throttled to a tenth": throttled}, rounds, warmup=0)
        proxy.kill()
        peaks = []
        for mirror in (None, minio.url()):
            with ProcessPoolExecutor(1, SPAWN) as pool:
                peaks.append(pool.submit(peak_memory, local, mirror).result())
    use_environment(environment)

    harness.table(f"Saving {flat.nbytes / 1e6:.0f} MB to a disk while the save before it is uploaded", rows)
    for name in [*rows][1:]:
        harness.ratio(f"stall, {name}", rows[name]["stall s"], rows["no mirror"]["stall s"], 1.05)
        harness.ratio(f"until durable, {name}", rows[name]["durable s"], rows["no mirror"]["durable s"], 1.2)
    harness.table("Uploading it to MinIO on loopback. Bare obstore sends it from memory, and checks nothing", up)
    harness.ratio("to bare obstore", up["mirror"]["seconds"], up["bare obstore"]["seconds"], 1.25)
    harness.ratio(f"the mirror's memory ({peaks[1] - peaks[0]:.0f} MB), to 256 MB", peaks[1] - peaks[0], 256, 1)


if __name__ == "__main__":
    main()
