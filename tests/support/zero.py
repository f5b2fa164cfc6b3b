"""Starts real DeepSpeed engines on gloo ranks, without a GPU and without compiling anything."""

import gc
import multiprocessing
import os
import pickle
import uuid
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch.distributed as dist

from support import processes
from support.scripts import ranks


def launch(folder, size, target, *args, **options):
    """Like `ranks.launch`, but the ranks fork from a process that has imported DeepSpeed once for all launches."""
    return pickle.loads(_launcher().submit(_launch, folder, size, target, args, options).result())


def succeeded(results):
    """What `launch` returned, or else the first rank's error."""
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


@cache
def _launcher():
    return ProcessPoolExecutor(1, processes.context, prepare)


def _launch(folder, size, target, args, options):
    return pickle.dumps(fork_ranks(folder, size, target, *args, **options))


def prepare():
    """Import DeepSpeed for the CPU."""
    os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would take minutes to compile.
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes in float16 on any CPU, if slowly.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    gc.freeze()  # DeepSpeed collects garbage several times for each engine that it makes.


def fork_ranks(folder, size, target, *args, **options):
    """Run ranks that fork from this process, which has called `prepare` and has started no threads."""
    meeting = Path(folder) / f"meeting-{uuid.uuid4().hex}"
    meeting.mkdir()
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=_rank, args=(meeting, rank, size, target, args, options)) for rank in range(size)]
    for child in children:
        child.start()
    codes = [processes.finish(child) for child in children]
    paths = [meeting / str(rank) for rank in range(size)]
    return [pickle.loads(path.read_bytes()) if path.exists() else code for path, code in zip(paths, codes, strict=True)]


def _rank(meeting, rank, size, target, args, options):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    ranks._rank(meeting, rank, size, target, args, options)


def config(stage, *, bf16=False, zero=None, **more):
    """A DeepSpeed config with small buckets: the default ones take gigabytes for any model."""
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    if stage == 3:
        buckets |= {"stage3_prefetch_bucket_size": 100_000, "stage3_param_persistence_threshold": 8}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, **buckets, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": bf16},
        **more,
    }


def initialize(model, optimizer, stage, *, scheduler=None, **options):
    """An engine around a torch optimizer, since DeepSpeed's own are compiled. `options` are those of `config`."""
    import deepspeed

    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config(stage, **options)
    )
    assert (engine.zero_optimization_stage(), engine.dp_world_size) == (stage, dist.get_world_size())
    return engine


def let_accelerate_use_deepspeed():
    """On a CPU, Accelerate and the Trainer drop DeepSpeed without a word. This makes them keep it."""
    import transformers.training_args
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *args, **options: ("gloo", DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
