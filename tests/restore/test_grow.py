"""`grow` fills the leading part of a larger tensor, and leaves the rest as the script set it."""

import copy

import pytest
import torch
from torch import nn

import restpoint
from restpoint import MismatchError
from support.comparing import assert_same_weights, copy_of
from support.scripts.ranks import launch
from support.scripts.shards import grown_embedding
from support.training import quiet_run
from support.versions import FSDP2_ON_CPUS, needs


def tied(tokens, width=4, seed=0, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(tokens, width), "head": nn.Linear(width, tokens)})
    model.head.weight = model.embed.weight
    return {"model": model, "optimizer": optimizer(model.parameters())}


def step(state):
    model = state["model"]
    state["optimizer"].zero_grad()
    model.head(model.embed(torch.arange(model.embed.num_embeddings))).square().mean().backward()
    state["optimizer"].step()


def trained(location, **options):
    state = tied(5, **options)
    with quiet_run(location, state) as run:
        for _ in run.steps(2):
            step(state)
    return state


def pasted(small, large):
    result = large.detach().clone()
    result[tuple(map(slice, small.shape))] = small.detach()
    return result


@pytest.mark.parametrize("size", [(8, 4), (5, 6), (7, 5)])
def test_it_equals_pasting_by_hand_and_the_pattern_may_stay_in_the_script(tmp_path, said, size):
    old, state, by_hand = trained(tmp_path), tied(*size, seed=1), tied(*size, seed=1)
    for saved, parameter in zip(old["model"].parameters(), by_hand["model"].parameters(), strict=True):
        parameter.data = pasted(saved, parameter)
        moments = copy.deepcopy(old["optimizer"].state[saved])
        moments |= {key: pasted(moments[key], torch.zeros_like(parameter)) for key in ("exp_avg", "exp_avg_sq")}
        by_hand["optimizer"].state[parameter] = moments
    for total in (3, 4):
        with quiet_run(tmp_path, state, grow=["head"]) as run:
            for _ in run.steps(total):
                step(state), step(by_hand)
        assert_same_weights(state["model"], by_hand["model"])
        assert state["model"].head.weight is state["model"].embed.weight
        state = tied(*size, seed=2)
    assert said().count("have grown") == 1


@pytest.mark.parametrize("way", ["init", "restore", "torch.save"])
def test_it_works_for_starting_weights_and_for_other_tools_files(tmp_path, way):
    old, state = trained(tmp_path / "old"), tied(8, seed=1)
    expected = {name: pasted(old["model"].state_dict()[name], t) for name, t in copy_of(state["model"]).items()}
    if way == "restore":
        restpoint.open(tmp_path / "old").restore(state, grow="model.*")
    else:
        torch.save(old["model"].state_dict(), tmp_path / "old.pt")
        with quiet_run(tmp_path / "new", state, init=tmp_path / ("old" if way == "init" else "old.pt"), grow=["*"]):
            pass
    assert_same_weights(state["model"], expected)


def test_tokens_added_by_transformers_keep_its_initial_values(tmp_path):
    from support.models import gpt2

    old = gpt2(seed=0)
    restpoint.save(tmp_path / "old", {"model": old})
    model = gpt2(seed=1)
    model.resize_token_embeddings(old.config.vocab_size + 3)
    expected = {name: pasted(old.state_dict()[name], tensor) for name, tensor in copy_of(model).items()}
    restpoint.open(tmp_path / "old").restore({"model": model}, grow=["transformer.wte"])
    assert_same_weights(model, expected)


def averaged(kind, classes, seed):
    torch.manual_seed(seed)
    model = nn.Linear(2, classes)
    if kind == "object":
        ema = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters())
        return {"model": model, "ema": ema}, lambda: ema.shadow_params[0]
    weight = torch.randn(classes, 2)
    state = {"model": model, "ema": {"weight": weight} if kind == "dict" else nn.Parameter(weight)}
    return state, lambda: state["ema"]["weight"] if kind == "dict" else state["ema"]


@pytest.mark.parametrize("kind", ["object", "dict", "parameter"])
def test_what_follows_a_grown_weight_must_be_named_and_then_grows_too(tmp_path, kind):
    (old, old_average), (state, average) = averaged(kind, 1, 0), averaged(kind, 3, 1)
    checkpoint = restpoint.save(tmp_path / "c", old)
    with pytest.raises(MismatchError, match=r"ema\S* has shape \[1, 2\] .* name it in the option grow"):
        checkpoint.restore(state, grow=["model"])
    expected = pasted(old_average(), average())
    checkpoint.restore(state, grow=["model", "ema"])
    assert torch.equal(average(), expected)


@pytest.mark.parametrize("optimizer", [torch.optim.Adafactor, torch.optim.ASGD, torch.optim.Rprop])
def test_state_that_is_no_moment_starts_fresh_and_is_named(tmp_path, said, optimizer):
    trained(tmp_path, optimizer=optimizer)
    state = tied(8, optimizer=optimizer)
    with quiet_run(tmp_path, state, grow=["head"]):
        assert not state["optimizer"].state[state["model"].embed.weight]
        step(state)
    assert "keeps more than moments for model.embed.weight" in said()


@pytest.mark.parametrize(
    ("tokens", "grow", "cause"),
    [
        (3, ["head"], "grow cannot make a tensor smaller"),
        (8, [], "name it in the option grow"),
        (8, ["embed"], r"head.bias has shape \[5\]"),
        (5, ["haed"], "grow names 'haed', but there is no such tensor"),
    ],
)
def test_what_does_not_fit_is_named_and_nothing_changes(tmp_path, tokens, grow, cause):
    trained(tmp_path)
    state = tied(tokens, seed=1)
    before = copy_of(state["model"])
    with pytest.raises(MismatchError, match=cause), quiet_run(tmp_path, state, grow=grow):
        pass
    assert_same_weights(state["model"], before)


@needs(*FSDP2_ON_CPUS)
def test_shards_grow_onto_another_number_of_ranks(tmp_path):
    _, (weights, moments) = launch(tmp_path, 2, grown_embedding, tmp_path / "run", 5, 0, [])[0]
    results = launch(tmp_path, 3, grown_embedding, tmp_path / "run", 10, 1, ["weight"])
    (resumed, resumed_moments), _ = results[0]
    assert results == [results[0]] * 3
    assert restpoint.open(tmp_path / "run").config == {"rows": 10}
    torch.manual_seed(1)
    assert resumed == weights + nn.Embedding(10, 3).weight[5:].tolist()
    assert resumed_moments == moments + [[0.0] * 3] * 5
