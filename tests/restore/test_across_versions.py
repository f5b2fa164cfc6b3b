"""Runs that Transformers 4.57 began, with `support.scripts.across_versions`, go on under the installed version."""

import shutil

import pytest
import torch

import restpoint
from support.processes import ROOT

BEGUN = ROOT / "tests/compatibility/frozen/transformers-4.57"


@pytest.fixture(scope="module")
def jobs():
    from support.scripts import across_versions

    return across_versions


@pytest.mark.parametrize("inside_a_module", [False, True])
@pytest.mark.parametrize("kind", ["vit", "mixtral", "clip_text", "llava"])
def test_a_run_ends_where_it_did_under_transformers_4(jobs, kind, inside_a_module, tmp_path):
    state = jobs.state_of(kind)
    if inside_a_module:
        wrapped = {"model": torch.nn.ModuleDict({"net": state["model"]}), "optimizer": state["optimizer"]}
        restpoint.open(BEGUN / kind / "wrapped").restore(wrapped)
        jobs.train(kind, state, [3, 4])
    else:
        with restpoint.Run(shutil.copytree(BEGUN / kind / "run", tmp_path / "run"), state, progress=False) as run:
            assert run.step == 2
            jobs.train(kind, state, run.steps(4))
    expected = type(state["model"]).from_pretrained(BEGUN / kind / "step-4")
    # Two steps move a weight by up to 0.02, and by other amounts with any other moments.
    torch.testing.assert_close(state["model"].state_dict(), expected.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["vit", "mixtral", "clip_text", "llava"])
def test_a_model_starts_from_the_folder_that_transformers_4_saved(jobs, kind):
    model = jobs.build(kind)
    restpoint.open(BEGUN / kind / "step-4").restore({"model": model})
    expected = type(model).from_pretrained(BEGUN / kind / "step-4")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_factored_moments_of_fused_experts_are_refused_and_can_be_skipped(jobs):
    state = jobs.state_of("mixtral", torch.optim.Adafactor)
    if not any(name.endswith("gate_up_proj") for name in state["model"].state_dict()):
        pytest.skip("this Transformers does not fuse experts")
    with pytest.raises(restpoint.MismatchError, match=r"not one value for each weight.*skip optimizer"):
        restpoint.open(BEGUN / "factored").restore(state)
    restpoint.open(BEGUN / "factored").restore(state, skip=["optimizer"])
