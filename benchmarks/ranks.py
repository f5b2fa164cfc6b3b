"""Two FSDP2 ranks beside DCP, and a simulation of 1,024 ranks."""

import os
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import restpoint
from benchmarks import peers
from benchmarks.harness import (
    MANY_ROUNDS,
    Figures,
    evict,
    interleave,
    memory_of,
    quiet,
    ratio,
    ready_free_memory,
    scratch,
    table,
    timed,
    whole_process,
)
from restpoint._collector import collector_paused
from restpoint._format.manifest import (
    MANIFEST,
    EntryRecord,
    FileRecord,
    Manifest,
    Summary,
    TensorRecord,
    encode_manifest,
)
from restpoint._format.tensors import Region
from restpoint._restore.digests import ReadDigests
from restpoint._restore.fill import spans_for
from restpoint._save.assembly import RankPart, assemble
from restpoint._save.balance import WriteItem, assign
from restpoint._state.plan import RestorePlan
from restpoint._stores import store_at
from restpoint._torch.shards import GlobalTensor

RANKS, TENSORS = 1024, 1000


def slowest(figures: Figures) -> Figures:
    values = torch.tensor(list(figures.values()), dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return dict(zip(figures, values.tolist(), strict=True))


def one_save(peer: peers.Peer) -> Figures:
    if dist.get_rank() == 0:
        peer.discard()
        peer.prepare()
    dist.barrier()
    stall = timed(peer.save)
    return slowest({"stall s": stall, "durable s": stall + timed(peer.wait)})


def cold(folder: Path, work) -> Figures:
    evict(folder)
    if dist.get_rank() == 0:
        ready_free_memory()
    dist.barrier()
    return slowest({"load s": timed(work)})


def rank_main(rank: int, folder: Path) -> None:
    quiet()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    model = fully_shard(peers.gpt2()["model"], mesh=init_device_mesh("cpu", (2,)))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    peers.train_step(state)
    model.reshard()
    share = 3 * sum(parameter.to_local().nbytes for parameter in model.parameters()) / 1e6
    contenders = {}

    def first_save() -> None:
        ours = contenders["restpoint"] = peers.Restpoint(state, folder / "ours")
        ours.save()
        ours.wait()

    extra = slowest({"MB": memory_of(first_save)})["MB"]
    contenders["DCP save"] = peers.DcpSync(state, folder / "sync")
    contenders["DCP async_save"] = peers.DcpAsync(state, folder / "async")
    rows = interleave({name: partial(one_save, peer) for name, peer in contenders.items()}, MANY_ROUNDS)
    theirs = contenders["DCP save"]
    loads = {
        "restpoint": lambda: restpoint.open(folder / "ours").restore(state),
        "DCP save": lambda: dcp.load(theirs.state_dicts(), checkpoint_id=theirs.path),
    }
    for name, figures in interleave({name: partial(cold, folder, work) for name, work in loads.items()}).items():
        rows[name] |= figures
    for peer in contenders.values():
        peer.close()
    if rank == 0:
        table("GPT-2 124M with AdamW, FSDP2 on 2 ranks", rows)
        ratio("stall, to DCP async_save's", rows["restpoint"]["stall s"], rows["DCP async_save"]["stall s"], 1)
        best = min(rows[name]["durable s"] for name in ("DCP save", "DCP async_save"))
        ratio("until durable, to DCP's best", rows["restpoint"]["durable s"], best, 1)
        ratio("a rank's extra memory, to its share", extra, share, 1.2)
    dist.destroy_process_group()


def plan(names: list[str], shards: int) -> float:
    """Time rank 0's planning of a save. With fewer shards than ranks, the rest are replicas."""
    rows, widths = 4096 // shards, (1024, 4096, 11008)
    items = [
        [
            WriteItem(("model", name), (4096, width), (rank % shards * rows, 0), (rows, width), 4)
            for name, width in zip(names, cycle(widths))
        ]
        for rank in range(RANKS)
    ]
    return timed(lambda: assign(items))


def plan_restore(folder: Path, names: list[str], shape: tuple[int, int], ranks: int) -> None:
    """Do all that a rank does before its first read: open the checkpoint, match its tensors, and plan the reads."""
    rank, rows = ranks // 2, -(-shape[0] // ranks)
    region = Region((rank * rows, 0), (rows, shape[1]))
    live = {name: GlobalTensor(shape, torch.float32, [(region, torch.empty(region.shape))]) for name in names}
    reader, plan = restpoint.open(folder)._reader, RestorePlan(str(folder))
    with collector_paused():
        plan.match("model", reader.entries_of_rank(rank)["model"].tensors, live)
        plan.check()
        spans = list(spans_for(plan.fills, ReadDigests()))
    assert sum(span.stop - span.start for span in spans) == len(names) * rows * shape[1] * 4


def simulate(folder: Path) -> None:
    """Time rank 0's work on the messages that 1,024 ranks would send. No tensor data is written."""
    shape, rows, names = (4 * RANKS, 256), 4, [f"layers.{number}.weight" for number in range(TENSORS)]
    regions = [((rank * rows, 0), (rows, 256)) for rank in range(RANKS)]
    figures = {f"plan, {shards} shards s": plan(names, shards) for shards in (RANKS, RANKS // 8, 1)}
    record = EntryRecord("model", "weights", [TensorRecord(name, "F32", shape) for name in names], layout="module")
    parts = [
        RankPart(
            [FileRecord(f"model.rank-{rank:05d}.safetensors", 4096 * TENSORS, ["0" * 16])],
            [record] if rank == 0 else [],
            [("model", name, None, 0, 4096 * number, *region) for number, name in enumerate(names)],
            [],
        )
        for rank, region in enumerate(regions)
    ]
    summary = Summary(kind="checkpoint", run="simulated", folder="checkpoint-1", step=1, ranks=RANKS)
    store = store_at(folder / "checkpoint-1")
    figures["manifest, each save s"] = timed(
        lambda: store.publish(MANIFEST, encode_manifest(Manifest(summary, assemble(parts))), replace=True)
    )
    figures["manifest MB"] = (folder / "checkpoint-1/restpoint.json").stat().st_size / 1e6
    for name, ranks in (("the same", RANKS), ("768", 768)):
        figures[f"plan a restore, on {name} ranks s"] = timed(partial(plan_restore, folder, names, shape, ranks))
    tensors = restpoint.open(folder)._reader.weight_set().tensors
    figures["read all chunk lists s"] = timed(lambda: [list(tensor.chunks) for tensor in tensors.values()])
    figures["ls s"] = whole_process([sys.executable, "-m", "restpoint", "ls", folder])["seconds"]
    table("Simulated: 1,024 ranks and 1,000 tensors", {"rank 0": figures})


def main() -> None:
    with scratch() as folder:
        torch.multiprocessing.spawn(rank_main, args=(folder,), nprocs=2)
    with scratch() as folder:
        simulate(folder)


if __name__ == "__main__":
    main()
