"""Lets a test that needs a newer library be skipped in the older stacks."""

from importlib import metadata

import pytest

from restpoint._tested import minor_version


def has(package, version):
    return minor_version(metadata.version(package)) >= minor_version(version)


def needs(package, version):
    """Make a mark for a test or a parameter."""
    return pytest.mark.skipif(not has(package, version), reason=f"needs {package} {version}")


def require(package, version):
    """Skip the test that is running."""
    if not has(package, version):
        pytest.skip(f"needs {package} {version}")


def pil_processor(name):
    """Find an image processor that needs no torchvision. Later releases of Transformers 5 add Pil to its name."""
    import transformers

    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


FSDP2_ON_CPUS = ("torch", "2.8")
NO_SCATTER = {"src_data_rank": None} if has("torch", "2.7") else {}
"""Options of `distribute_tensor`, with which each rank cuts its own shard."""
