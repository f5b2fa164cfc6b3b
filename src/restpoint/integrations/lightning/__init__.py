"""Lightning and Fabric, with restpoint's checkpoints."""

from restpoint.integrations.lightning._callback import ExactResume
from restpoint.integrations.lightning._plugin import CheckpointIO, load_from_checkpoint

__all__ = ["CheckpointIO", "ExactResume", "load_from_checkpoint"]
