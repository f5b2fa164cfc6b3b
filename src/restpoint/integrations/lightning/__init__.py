"""Lightning and Fabric, with restpoint's checkpoints."""

from restpoint.integrations.lightning._callback import ExactResume
from restpoint.integrations.lightning._loading import load_from_checkpoint
from restpoint.integrations.lightning._plugin import CheckpointIO

__all__ = ["CheckpointIO", "ExactResume", "load_from_checkpoint"]
