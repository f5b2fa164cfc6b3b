"""Two DeepSpeed ranks in ZeRO-2 and ZeRO-3, beside DeepSpeed's own save and load."""

import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import restpoint
from benchmarks import peers
from benchmarks.harness import Figures, interleave, memory_of, quiet, ratio, scratch, table
from benchmarks.ranks import cold, one_save, slowest

OURS, OVERLAP, THEIRS = "restpoint", "restpoint, overlap", "DeepSpeed"


class DeepSpeedSave(peers.Peer):
    def save(self) -> None:
        self.state["model"].save_checkpoint(self.path, tag="step")
        for file in self.path.glob(f"step/*zero_pp_rank_{dist.get_rank()}_*"):
            peers.fsync(file)
        dist.barrier()
        if dist.get_rank() == 0:
            peers.fsync(self.path)


def trained_engine(stage: int):
    """GPT-2 with 6 layers and 8,192 tokens, in bfloat16: 0.6 GB of master weights and moments."""
    import deepspeed
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, vocab_size=8192))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**8},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    tokens = torch.randint(8192, (1, 4))
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    return engine


def measure(stage: int, folder: Path) -> None:
    engine = trained_engine(stage)
    state, moments = {"model": engine}, engine.optimizer.optimizer.state
    share = 3 * sum(masters.nbytes for masters in moments) / 1e6
    rows: dict[str, Figures] = {}
    theirs = DeepSpeedSave(state, folder / "theirs")
    memory = {THEIRS: memory_of(theirs.save)}
    for name, kind in ((OVERLAP, peers.RestpointOverlap), (OURS, peers.Restpoint)):
        made = []

        def first_save() -> None:
            made.append(ours := kind(state, folder / name))  # noqa: B023
            ours.save()
            ours.wait()

        memory[name] = memory_of(first_save)
        contenders = {name: made[0]} | ({THEIRS: theirs} if name == OURS else {})
        rows |= interleave({label: partial(one_save, peer) for label, peer in contenders.items()})
        made[0].close()

    def load(work) -> Figures:
        moments.clear()  # As in an engine that has just been made.
        return cold(folder, work)

    loads = {
        OURS: lambda: restpoint.open(folder / OURS).restore(state),
        THEIRS: lambda: engine.load_checkpoint(theirs.path),
    }
    for name, figures in interleave({name: partial(load, work) for name, work in loads.items()}).items():
        rows[name] |= figures
    for name, extra in memory.items():
        rows[name] |= slowest({"extra MB": extra})
    if dist.get_rank() == 0:
        table(f"GPT-2 50M with AdamW in bfloat16, ZeRO-{stage} on 2 ranks, {share:.0f} MB on each", rows)
        ratio("stall, to DeepSpeed's save", rows[OURS]["stall s"], rows[THEIRS]["stall s"], 0.3)
        ratio("until durable, to DeepSpeed's", rows[OURS]["durable s"], rows[THEIRS]["durable s"], 1)
        ratio("restore, to DeepSpeed's load", rows[OURS]["load s"], rows[THEIRS]["load s"], 1)
        ratio("a rank's extra memory, to its share", rows[OURS]["extra MB"], share, 1.2)


def rank_main(rank: int, stage: int, folder: Path) -> None:
    import deepspeed

    quiet()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    measure(stage, folder)
    dist.destroy_process_group()


def main() -> None:
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    import deepspeed  # noqa: F401  Once, for all the ranks.
    from transformers import GPT2LMHeadModel  # noqa: F401

    for stage in (2, 3):
        with scratch() as folder:
            torch.multiprocessing.start_processes(rank_main, args=(stage, folder), nprocs=2, start_method="fork")


if __name__ == "__main__":
    main()
