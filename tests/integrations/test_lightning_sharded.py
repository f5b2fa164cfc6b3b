"""Lightning's FSDP and model-parallel strategies, on real gloo ranks."""

import pytest

import restpoint
from support.scripts.ranks import launch


@pytest.mark.slow
def test_sharding_strategies_resume_exactly_and_move_to_other_ranks(tmp_path):
    pytest.importorskip("lightning")
    from restpoint.integrations.lightning import load_from_checkpoint
    from support.scripts import lightning_sharded, with_lightning

    first, second = launch(tmp_path, 2, lightning_sharded.broken_and_unbroken, tmp_path)
    assert isinstance(first, dict), first
    assert isinstance(second, dict), second
    for kind, sharded in (("fsdp", (True, False)), ("parallel", (False, True))):
        assert all(results[kind][0] == results[kind][1] for results in (first, second))
        end = first[kind][0]
        assert (end["sharded"], end["ranks"], end["step"]) == (sharded, 2, 8)
        # The checkpoint of step 3 went with its last name.
        assert [checkpoint.step for checkpoint in restpoint.checkpoints(tmp_path / kind / "broken")] == [6]
        final = tmp_path / kind / "by hand/final.ckpt"
        assert len(list(final.parent.glob("checkpoint-8/model.rank-*.safetensors"))) == 2
        restpoint.open(final).verify()
        model = load_from_checkpoint(with_lightning.Regression, final)
        assert {name: value.tolist() for name, value in model.state_dict().items()} == end["weights"]
    assert first["stock"]["step"] >= 8
    source = tmp_path / "fsdp/by hand/final.ckpt"
    loaded, ended = launch(tmp_path, 3, lightning_sharded.on_other_ranks, tmp_path / "three", source)[0]
    assert loaded["weights"] == first["fsdp"][0]["weights"] != ended["weights"]
    assert (ended["ranks"], ended["step"]) == (3, 12)
    with pytest.raises(restpoint.MismatchError, match="only a fit under one of those"):
        with_lightning.fit(tmp_path / "alone", resume=source)
