import logging

import pytest


@pytest.fixture(scope="module")
def hf():
    from accelerate.state import AcceleratorState

    from support.scripts import with_trainer

    yield with_trainer
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def pl():
    from support.scripts import with_lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    return with_lightning
