"""Which checkpoints `Keep` keeps, strips and deletes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import restpoint
from restpoint import Keep
from restpoint._native.pruning import prune
from restpoint._native.retention import Candidate, ReasonKind, RetentionAction, judge
from restpoint._stores import store_at
from support.files import flip_bit
from support.runs import names, steps, write_scored_run
from support.training import tiny_state, train, train_step

counts = st.integers(1, 3)
rules = st.builds(
    Keep,
    last=counts,
    every=st.none() | st.integers(1, 9),
    lowest=st.none() | st.fixed_dictionaries({"loss": counts}),
    highest=st.none() | st.fixed_dictionaries({"loss": counts}),
    full=st.none() | counts,
)
scores = st.just({}) | st.fixed_dictionaries({"loss": st.floats(0, 1) | st.just(math.nan)})
histories = st.lists(st.tuples(st.integers(0, 30), scores, *[st.booleans()] * 4), max_size=12).map(
    lambda rows: [Candidate(f"c{number}", *row) for number, row in enumerate(rows)]
)


def survivors(keep, candidates):
    verdicts = judge(keep, candidates)
    return [
        Candidate(c.name, c.step, c.metrics, c.full and v.action == "keep", c.finite, c.damaged, c.finite_optimizer)
        for c, v in zip(candidates, verdicts, strict=True)
        if v.action != "delete"
    ]


@given(rules, histories)
def test_the_way_back_is_never_taken_or_thinned(keep, candidates):
    left = survivors(keep, candidates)
    good = [c for c in candidates if not c.damaged]
    finite = [c for c in good if c.full and c.finite]
    for tier in (good, [c for c in good if c.full], finite, [c for c in finite if c.finite_optimizer]):
        assert not tier or tier[-1] in left
    assert all(c in left for c in candidates if c.damaged)
    assert all(verdict.reasons for verdict in judge(keep, candidates))


@given(rules, histories)
def test_pruning_twice_takes_nothing_more(keep, candidates):
    once = survivors(keep, candidates)
    assert survivors(keep, once) == once


@given(rules, st.lists(st.floats(0, 1), min_size=1, max_size=15))
def test_pruning_as_the_run_goes_keeps_what_pruning_at_the_end_would(keep, losses):
    everything = [Candidate(f"c{n}", 3 * n + 1, {"loss": loss}) for n, loss in enumerate(losses)]
    rolling = []
    for candidate in everything:
        rolling = survivors(keep, [*rolling, candidate])
    assert [c.name for c in rolling] == [c.name for c in survivors(keep, everything)]
    if keep.lowest:
        count = keep.lowest["loss"]
        assert sorted(c.metrics["loss"] for c in rolling)[:count] == sorted(losses)[:count]


@pytest.mark.parametrize("keep", [0, -1])
def test_keeping_nothing_is_refused(tmp_path, keep):
    with pytest.raises(ValueError, match="keep=None"):
        restpoint.Run(tmp_path, {}, keep=keep)


@pytest.mark.parametrize("options", [{"full": 0}, {"every": 1.5}, {"lowest": "loss"}, {"highest": {"a": 0}}])
def test_wrong_rules_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Keep(**options)


def test_milestones_and_thinning(tmp_path):
    _, state = train(tmp_path, 14, every=2, keep=Keep(last=2, every=5, full=1))
    assert steps(tmp_path) == [6, 10, 12, 14]
    assert [(tmp_path / name / "state").exists() for name in names(tmp_path)] == [False, False, True, False]
    thinned = restpoint.open(tmp_path, step=6)
    thinned.verify()
    thinned.restore({"model": state["model"]})
    with pytest.raises(restpoint.MismatchError, match="thinned"):
        thinned.restore(state)


def test_last_counts_distinct_steps(tmp_path):
    _, state = train(tmp_path, 2, every=1, keep=2)
    with restpoint.Run(tmp_path, state, keep=2) as run:
        run.save()
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2-2"]
    assert restpoint.open(tmp_path, step=2).location.endswith("checkpoint-2-2")


def scored_run(location, losses, keep, late=False):
    with restpoint.Run(location, {}, every=1, keep=keep, progress=False) as run:
        for loss in losses:
            if not late:
                run.log(val_loss=loss, step=run.step + 1)
            run.advance()
            if late:
                run.wait()
                run.log(val_loss=loss)


@pytest.mark.parametrize("late", [False, True])
def test_the_best_is_kept_whenever_it_was_logged_and_nan_is_never_best(tmp_path, late):
    scored_run(tmp_path, [math.nan, 0.5, 0.4, 0.7, 0.6], Keep(lowest={"val_loss": 1}), late)
    assert steps(tmp_path) == [3, 5]
    best = restpoint.open(tmp_path, step="lowest:val_loss")
    assert (best.step, best.metrics) == (3, {"val_loss": 0.4})


def test_a_mistyped_metric_loses_nothing(tmp_path, said):
    scored_run(tmp_path, [0.3, 0.2, 0.1], Keep(lowest={"vall_loss": 1}))
    assert steps(tmp_path) == [1, 2, 3]
    assert said().count("'vall_loss'") == 1
    assert "so far: val_loss" in said()


def test_metrics_do_not_count_for_a_checkpoint_that_a_fallback_abandoned(tmp_path):
    scored_run(tmp_path, [0.5, 0.9], None)
    flip_bit(tmp_path / "checkpoint-2/state/values.json", 5)
    scored_run(tmp_path, [0.1], None, late=True)
    found = {c.location.rpartition("/")[2]: c.metrics["val_loss"] for c in restpoint.checkpoints(tmp_path)}
    assert found == {"checkpoint-1": 0.5, "checkpoint-2": 0.9, "checkpoint-2-2": 0.1}


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_run_that_diverges_keeps_its_way_back(tmp_path, said, poison):
    state = tiny_state()
    with restpoint.Run(tmp_path, state, every=1, keep=Keep(last=3, full=1), progress=False) as run:
        for step in run.steps(8):
            train_step(state) if step < 3 else state["model"][0].weight.data.fill_(poison)
    assert steps(tmp_path) == [2, 6, 7, 8]
    assert "NaN or Inf in model.0.weight. checkpoint-2 is the last with finite weights" in said()
    restpoint.open(tmp_path, step=2).restore(state)


def test_an_infinite_moment_is_divergence_though_the_weights_stay_finite(tmp_path, said):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with restpoint.Run(tmp_path, {"model": model, "optimizer": optimizer}, every=1, keep=Keep(2, full=1)) as run:
        for step in run.steps(6):
            model.weight.grad = torch.full((1, 2), 1e25 if step == 3 else 1.0)
            optimizer.step()
    assert model.weight.isfinite().all()
    assert steps(tmp_path) == [2, 5, 6]
    assert "checkpoint-3 has NaN or Inf in optimizer.state/model.weight/exp_avg_sq" in said()
    restpoint.open(tmp_path, step=2).restore({"model": model, "optimizer": optimizer})
    assert optimizer.state[model.weight]["exp_avg_sq"].isfinite().all()


def test_an_infinite_mask_is_no_divergence(tmp_path, said):
    state = tiny_state()
    state["model"].register_buffer("mask", torch.tensor([-math.inf, 0]))
    train(tmp_path, 2, state | {"best": torch.tensor(math.inf)}, every=1, keep=1)
    assert steps(tmp_path) == [2]
    assert "NaN" not in said()


def test_a_bare_parameter_that_diverges_keeps_its_way_back(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    with restpoint.Run(tmp_path, {"weight": weight}, every=1, keep=1) as run:
        for step in run.steps(4):
            weight.data.fill_(math.nan if step > 2 else 1)
    assert steps(tmp_path) == [2, 4]


def test_pruning_does_not_follow_a_link(tmp_path):
    train(tmp_path / "run", 1)
    (tmp_path / "run/checkpoint-1").rename(tmp_path / "archived")
    (tmp_path / "run/checkpoint-1").symlink_to(tmp_path / "archived")
    assert train(tmp_path / "run", 2, keep=1)[0].resumed_from.step == 1
    assert restpoint.open(tmp_path / "archived").verify()


@pytest.mark.parametrize("direction", ["lowest", "highest"])
def test_of_equal_scores_step_opens_the_one_that_keep_keeps(tmp_path, direction):
    for name, keep in {"all": None, "best": Keep(**{direction: {"score": 1}})}.items():
        write_scored_run(tmp_path / name, 40, metrics=lambda step: {"score": 1.0}, keep=keep)
    assert steps(tmp_path / "best") == [10, 40]
    assert restpoint.open(tmp_path / "all", step=f"{direction}:score").step == 10


def test_step_passes_over_the_best_if_its_step_was_saved_again(tmp_path):
    with restpoint.Run(tmp_path, tiny_state(), progress=False) as run:
        for loss in (0.5, 0.1):
            run.advance()
            run.log(loss=loss)
            run.save()
        run.wait()
    (tmp_path / "checkpoint-2").rename(tmp_path / "aside")
    with restpoint.Run(tmp_path, tiny_state(), progress=False) as run:
        (tmp_path / "aside").rename(tmp_path / "checkpoint-2")
        run.advance()
        run.log(loss=0.9)
    opened = restpoint.open(tmp_path, step="lowest:loss")
    prune(store_at(tmp_path), Keep(lowest={"loss": 1}))
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2-2"]
    assert opened.step == 1


@pytest.mark.parametrize("dry_run", [False, True])
def test_prune_reports_a_linked_checkpoint_as_kept_for_being_one(run, tmp_path, dry_run):
    (run / "checkpoint-10").rename(tmp_path / "elsewhere")
    (run / "checkpoint-10").symlink_to(tmp_path / "elsewhere")
    sizes = [restpoint.open(run, step=step)._reader.summary.bytes for step in (20, 30)]
    result = prune(store_at(run), Keep(), dry_run=dry_run)
    assert [(decision.action, decision.reasons[0].kind) for decision in result.checkpoints] == [
        (RetentionAction.KEEP, ReasonKind.LINKED),
        (RetentionAction.DELETE, ReasonKind.UNWANTED),
        (RetentionAction.DELETE, ReasonKind.UNWANTED),
        (RetentionAction.KEEP, ReasonKind.RECENT),
    ]
    assert result.freed_bytes == sum(sizes)
    assert steps(run) == ([10, 20, 30, 40] if dry_run else [10, 40])


@given(rules, histories)
def test_a_brief_judgement_leaves_out_only_what_a_rule_keeps_as_it_is(keep, candidates):
    brief, kinds = judge(keep, candidates, brief=True), {ReasonKind.RECENT, ReasonKind.MILESTONE, ReasonKind.BEST}
    assert brief == [
        verdict
        for verdict in judge(keep, candidates)
        if verdict.action != "keep" or kinds.isdisjoint(reason.kind for reason in verdict.reasons)
    ]
