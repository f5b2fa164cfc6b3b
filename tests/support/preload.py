"""What the fork server imports once, for all its children."""

import gc

import torch._dynamo  # The first optimizer imports it, which takes seconds.
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.pipelining  # noqa: F401

gc.freeze()  # Otherwise each child's collector would touch, and so copy, every page of the imports.
