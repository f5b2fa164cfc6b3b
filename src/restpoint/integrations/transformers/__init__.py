"""The Transformers Trainer, with restpoint's checkpoints."""

import transformers

from restpoint.integrations.transformers._hooks import TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, saving in the background and resuming exactly."""
