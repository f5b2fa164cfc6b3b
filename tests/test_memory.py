"""`restpoint.memory`: gradient checkpointing and offloading."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from restpoint import memory
from support.adapters import Classifier, after_steps, gpt2, lora, output, same, unet


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.decoder = inner

    def forward(self, *args, **kwargs):
        return self.decoder(*args, **kwargs)


def gradients_and_kept_bytes(model):
    kept = []
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        loss = output(model.train()).square().mean()
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()
    return gradients, sum(kept)


@pytest.mark.parametrize(
    "build", [gpt2, lambda: after_steps(lora()), lambda: nn.DataParallel(Holder(after_steps(lora()))), unet]
)
def test_gradients_are_equal_and_less_is_kept(build):
    model = build()
    before, kept_before = gradients_and_kept_bytes(model)
    assert "gradient checkpointing" in memory.reduce(model).done
    after, kept_after = gradients_and_kept_bytes(model)
    assert same(before, after)
    assert any(gradient.any() for gradient in after)
    assert kept_after < 0.6 * kept_before


def test_it_reaches_through_wrappers_and_can_be_repeated():
    base = gpt2()
    wrapped = torch.compile(Holder(lora(base)), backend="eager")
    for _ in range(2):
        result = memory.reduce(wrapped)
    assert result.done == ("gradient checkpointing", "input gradients", "no KV cache")
    assert result.not_done == {}
    assert base.config.use_cache is False
    assert base.get_input_embeddings()(torch.tensor([1])).requires_grad


def test_it_says_what_it_could_not_do(said):
    result = memory.reduce(Classifier())
    assert result.done == ()
    assert list(result.not_done) == ["gradient checkpointing", "input gradients", "no KV cache"]
    assert "could not be turned on" in said()
    assert list(memory.reduce(unet()).not_done) == ["input gradients", "no KV cache"]


def test_offload_moves_the_named_modules_that_exist():
    def part():
        module = nn.Module()
        module.register_buffer("table", torch.empty(2, device="meta"))
        return module

    with FakeTensorMode():  # Its buffers can move from "meta" to the CPU, so no GPU is needed.
        model = Holder(nn.ModuleDict({"encoder": part(), "head": part()}))
        model.vae = part()
        moved = memory.offload(nn.DataParallel(model), ["vae", "text_encoder", "decoder.encoder", "training"])
    assert moved == ["vae", "decoder.encoder"]
    devices = {name: buffer.device.type for name, buffer in model.named_buffers()}
    assert devices == {"vae.table": "cpu", "decoder.encoder.table": "cpu", "decoder.head.table": "meta"}


def test_offload_refuses_to_take_a_tied_tensor_along():
    with pytest.raises(ValueError, match="lm_head shares a tensor"):
        memory.offload(lora(), "lm_head")


@pytest.mark.gpu
def test_offload_frees_device_memory():
    model = Classifier().cuda()
    before = torch.cuda.memory_allocated()
    assert memory.offload(model, ["encoder"]) == ["encoder"]
    assert torch.cuda.memory_allocated() < before
    assert model.encoder[0].weight.is_cpu
    assert model.head[0].weight.is_cuda
