"""Saves and restores on a real S3 server on loopback. That shows the client's overhead, not a network's speed."""

import itertools
import logging
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import s3fs
import torch
from obstore.store import S3Store

import restpoint
from benchmarks import harness
from restpoint._stores import store_at

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.minio import Minio, use_environment

LAYERS, WIDTH = 32, 2048
PART = 16 << 20


def new_state() -> dict:
    return {"model": torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))}


def extra_memory(url: str) -> float:
    """In a process of its own: the peak over three saves, less what the state alone took."""
    logging.getLogger("restpoint").setLevel(logging.ERROR)
    state = new_state()

    def three_saves() -> None:
        with restpoint.Run(url, state, every=1, keep=1, progress=False) as run:
            for _ in run.steps(3):
                pass

    return harness.memory_of(three_saves)


def save(run: restpoint.Run) -> harness.Figures:
    run.advance()
    start = time.perf_counter()
    run.save()
    stall = time.perf_counter() - start
    run.wait()
    return {"stall s": stall, "durable s": time.perf_counter() - start}


def main() -> None:
    logging.getLogger("restpoint").setLevel(logging.ERROR)
    state = new_state()
    model = state["model"]
    flat = torch.cat([weight.detach().flatten() for weight in model.parameters()]).view(torch.uint8).numpy()
    size, rounds = flat.nbytes, min(3, harness.ROUNDS)
    environment = dict(os.environ)
    with harness.scratch() as folder, Minio(folder) as minio:
        use_environment(minio.environment)
        bare = S3Store(minio.bucket, client_options={"allow_http": True})
        files = s3fs.S3FileSystem(endpoint_url=minio.endpoint)
        url, names, last = minio.url(), itertools.count(), {}

        def fresh(kind: str) -> str:
            """Peers write a new key each time too, and their old one goes outside the timing."""
            if kind in last:
                bare.delete(last[kind])
            last[kind] = f"{kind}-{next(names)}"
            return last[kind]

        def put_bare() -> harness.Figures:
            key = fresh("bare")
            return {"durable s": harness.timed(lambda: bare.put(key, flat, chunk_size=PART, max_concurrency=8))}

        def put_torch() -> harness.Figures:
            key, start = fresh("torch"), time.perf_counter()
            with files.open(f"{minio.bucket}/{key}", "wb") as file:
                torch.save(model.state_dict(), file)
            return dict.fromkeys(("stall s", "durable s"), time.perf_counter() - start)

        def get_bare() -> None:
            def get(start: int) -> int:
                return len(bare.get_range(last["bare"], start=start, length=PART))

            with ThreadPoolExecutor(8) as pool:
                assert sum(pool.map(get, range(0, size, PART))) == size

        def get_torch() -> None:
            with files.open(f"{minio.bucket}/{last['torch']}", "rb") as file:
                model.load_state_dict(torch.load(file))

        with (
            restpoint.Run(url, state, progress=False, signals=False) as cloud,
            restpoint.Run(folder / "run", state, progress=False, signals=False) as disk,
        ):
            cases = {"restpoint, S3": lambda: save(cloud), "restpoint, disk": lambda: save(disk)}
            up = harness.interleave(cases | {"bare obstore": put_bare, "torch.save, s3fs": put_torch}, rounds)
        store = store_at(url)
        loads = {
            "restpoint": lambda: restpoint.open(store).restore(state),
            "bare obstore": get_bare,
            "torch.load, s3fs": get_torch,
        }
        down = harness.interleave(
            {name: lambda load=load: {"seconds": harness.timed(load)} for name, load in loads.items()}, rounds
        )
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            extra = pool.submit(extra_memory, minio.url()).result()
    use_environment(environment)

    harness.table(f"Saving {size / 1e6:.0f} MB to MinIO on loopback", up)
    ours = up["restpoint, S3"]
    harness.ratio("until durable, to bare obstore", ours["durable s"], up["bare obstore"]["durable s"], 1.25)
    harness.ratio("until durable, to torch.save", ours["durable s"], up["torch.save, s3fs"]["durable s"], 1)
    harness.ratio("stall, to the stall on a disk", ours["stall s"], up["restpoint, disk"]["stall s"], 1.1)
    harness.ratio(f"extra memory ({extra:.0f} MB), to 1.1x the state plus 256 MB", extra, 1.1 * size / 1e6 + 256, 1)
    harness.table("Restoring it. Bare obstore only fetches the bytes: it checks nothing, and fills no tensor", down)
    harness.ratio("to bare obstore", down["restpoint"]["seconds"], down["bare obstore"]["seconds"], 1.25)
    harness.ratio("to torch.load", down["restpoint"]["seconds"], down["torch.load, s3fs"]["seconds"], 1)


if __name__ == "__main__":
    main()
