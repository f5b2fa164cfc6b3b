"""The training time that saves cost: their stalls, and what their background work takes from the steps beside it."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import MANY_ROUNDS, Figures, interleave, ratio, scratch, table, timed
from benchmarks.peers import OTHERS, OURS, Peer, train_step, trained_gpt2

STEPS, SAVES = 50, 5


def one_save(peer: Peer) -> Figures:
    """The steps until the save is durable, against those on either side, since a shared machine's pace drifts."""

    def step() -> float:
        return timed(lambda: train_step(peer.state, peer.lock()))

    paces = [step(), step()]
    peer.prepare()
    stall = timed(peer.save)
    with ThreadPoolExecutor(1) as pool:
        durable, beside = pool.submit(peer.wait), [step()]
        while not durable.done() and len(beside) < STEPS // SAVES:
            beside.append(step())
        stall += timed(durable.result)
    paces += [step(), step()]
    peer.discard()
    pace = statistics.median(paces)
    return {"lost s": SAVES * (stall + sum(beside) - len(beside) * pace), "50 steps s": STEPS * pace}


def main() -> None:
    state = trained_gpt2()
    with scratch() as folder:
        contenders = {name: kind(state, folder / name) for name, kind in (OURS | OTHERS | {"no saves": Peer}).items()}
        rows = interleave({name: partial(one_save, peer) for name, peer in contenders.items()}, MANY_ROUNDS, warmup=0)
        for peer in contenders.values():
            peer.close()
    table(f"Training time lost over {STEPS} steps with {SAVES} saves", rows)
    for name in OURS:
        ratio(f"{name}, to the best peer", rows[name]["lost s"], min(rows[other]["lost s"] for other in OTHERS), 1)


if __name__ == "__main__":
    main()
