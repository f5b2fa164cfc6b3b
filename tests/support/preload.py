"""What the fork server imports once, for all its children."""

import torch._dynamo  # The first optimizer imports it, which takes seconds.
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
