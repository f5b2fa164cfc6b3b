"""The batches that `resumable` gives for a seed never change. `scenarios.draws` says how a sample is spelled."""

import ast

import pytest

from compatibility.scenarios import FIRST_SEED, OTHER_SEED, loader

SHUFFLED = [
    ["5:628 1:698", "0:975 6:287", "2:133 4:576", "3:208"],
    ["0:767 4:767", "2:888 6:511", "3:897 1:596", "5:125"],
]
EPOCHS = {
    ("map", 0): SHUFFLED,
    ("map", 2): SHUFFLED,
    ("iterable", 0): [
        ["0:356 1:281", "2:169 3:586", "4:841 5:136", "6:109"],
        ["0:082 1:661", "2:944 3:162", "4:269 5:987", "6:465"],
    ],
    ("iterable", 2): [
        ["0:356 2:281", "1:887 3:104", "4:169 6:586", "5:647"],
        ["0:082 2:661", "1:920 3:321", "4:944 6:162", "5:445"],
    ],
}


@pytest.mark.parametrize(("kind", "workers"), EPOCHS)
def test_a_seed_gives_the_released_batches(kind, workers):
    data = loader(kind, workers, FIRST_SEED)
    assert [list(data), list(data)] == EPOCHS[kind, workers]


@pytest.mark.parametrize(("kind", "workers"), EPOCHS)
def test_a_released_position_goes_on_in_mid_epoch(released, caplog, kind, workers):
    # The position of a map-style loader holds for any number of workers.
    state = ast.literal_eval((released / f"position-{kind}-{0 if kind == 'map' else workers}.txt").read_text())
    data = loader(kind, workers, OTHER_SEED)
    assert data.check_state(state) == []
    data.load_state_dict(state)
    assert data.epoch == 1
    assert list(data) == EPOCHS[kind, workers][1][1:]
    if kind == "map":
        assert not caplog.records  # A changed checksum of the order would be reported here.
