import gc
import logging
import os
import sys

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Importing bitsandbytes would download this kernel and run it. A folder without it makes it use its own code.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.path.dirname(__file__)}"

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


_modules_frozen = 0


def pytest_runtest_logfinish():
    """Hide what has been imported from the garbage collector, which the Trainer runs twice in each `train()`."""
    global _modules_frozen
    if len(sys.modules) > _modules_frozen + 50:
        _modules_frozen = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture
def said(caplog):
    """Call it for all that restpoint has logged so far in this test."""
    caplog.set_level(logging.INFO, logger="restpoint")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "restpoint")
