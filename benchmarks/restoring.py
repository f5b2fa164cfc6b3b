"""A cold restore of GPT-2 124M with AdamW, beside the peers."""

import time
from functools import partial
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import restpoint
from benchmarks import peers
from benchmarks.harness import MANY_ROUNDS, Figures, evict, interleave, ratio, ready_free_memory, scratch, table, timed
from restpoint._format.blobs import Blob
from restpoint._format.spans import load_spans, whole_file
from restpoint._restore import digests, restore
from restpoint._restore.read_back import read_back


def restores(state: dict, folder: Path) -> None:
    """Each fills the live model and optimizer from files that are not in the page cache."""
    ours = restpoint.save(folder / "ours", state)
    saved = {
        kind: kind(state, folder / f"restore-{kind.__name__}")
        for kind in (peers.Safetensors, peers.TorchSave, peers.DcpSync)
    }
    for peer in saved.values():
        peer.save()

    def with_safetensors() -> None:
        loaded = safetensors.torch.load_file(saved[peers.Safetensors].path / "state.safetensors")
        for name, tensor in peers.flat_tensors(state).items():
            tensor.copy_(loaded[name])

    def with_torch() -> None:
        for name, loaded in torch.load(saved[peers.TorchSave].path / "state.pt").items():
            state[name].load_state_dict(loaded)

    def with_restpoint() -> None:
        restpoint.open(ours.location).restore(state)

    def without_read_back() -> None:
        with (
            mock.patch.object(restore, "read_back"),
            mock.patch.object(digests.ReadDigests, "recording", lambda self, sink, *_: sink),
        ):
            with_restpoint()

    def bare_read() -> None:
        """The disk's limit: the same reads into the same buffers, with no check and no copy."""
        files = restpoint.open(ours.location)._reader.files.values()
        load_spans(span for blob in files for span in whole_file(Blob(blob.source, blob.key, blob.size)))

    def cold(work) -> Figures:
        evict(folder)
        ready_free_memory()
        spent, start = [], time.process_time()
        with mock.patch.object(restore, "read_back", lambda *given: spent.append(timed(partial(read_back, *given)))):
            seconds = timed(work)
        return {"seconds": seconds, "CPU-seconds": time.process_time() - start, "read-back, s": sum(spent)}

    works = {
        "restpoint, every byte checked": with_restpoint,
        "restpoint, not read back": without_read_back,
        "a bare read": bare_read,
        "safetensors": with_safetensors,
        "torch.load": with_torch,
        "DCP load": lambda: dcp.load(saved[peers.DcpSync].state_dicts(), checkpoint_id=saved[peers.DcpSync].path),
    }
    rows = interleave({name: partial(cold, work) for name, work in works.items()}, MANY_ROUNDS)
    table("Cold restore", rows)
    checked, unchecked = (rows[f"restpoint, {name}"]["seconds"] for name in ("every byte checked", "not read back"))
    ratio(
        "to the best peer",
        checked,
        min(rows[name]["seconds"] for name in ("safetensors", "torch.load", "DCP load")),
        0.7,
    )
    ratio("to torch.load", checked, rows["torch.load"]["seconds"], 1)
    ratio("to a bare read", checked, rows["a bare read"]["seconds"], 1.1)
    ratio("to a restore that is not read back", checked, unchecked, 1.1)


if __name__ == "__main__":
    with scratch() as folder:
        restores(peers.trained_gpt2(), folder)
