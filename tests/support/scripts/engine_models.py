"""Other libraries' models and odd layouts under torch's engines. Start these with `ranks.launch`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import restpoint
from support.scripts import engines

CPU = torch.device("cpu")
TOKENS = torch.arange(12).view(2, 6)


def llama(seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes))


def _steps(location, state, loss, total, **options):
    with restpoint.Run(location, state, every=2, keep=None, progress=False, **options) as run:
        for _ in run.steps(total):
            loss().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()


def _llama_stages(folder):
    """Load a pretrained model, whose file has its tied head only as the embedding, into two stages, and save those."""
    model = llama(seed=7)
    model.model.layers = nn.ModuleDict({str(dist.get_rank()): model.model.layers[dist.get_rank()]})
    if dist.get_rank():
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    with restpoint.Run(folder / "stages", {"model": model}, init=folder / "pretrained", progress=False) as run:
        run.advance()


def _llama_under_fsdp1(folder, name, adapt=lambda model: model, **options):
    """Train from pretrained weights, redo the last steps in another model, and return both models' logits."""
    logits = []
    for run, source in (("unbroken", {}), ("resumed", {"resume_from": folder / name / "unbroken/checkpoint-2"})):
        base = llama(seed=0 if name == "lora" else len(logits) + 1)
        policy = ModuleWrapPolicy([type(base.model.layers[0])])
        torch.manual_seed(len(logits))
        model = FullyShardedDataParallel(adapt(base), auto_wrap_policy=policy, device_id=CPU, **options)
        state = {
            "model": model,
            "optimizer": torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01),
        }
        source = source or ({} if name == "lora" else {"init": folder / "pretrained"})
        tokens = TOKENS + dist.get_rank()
        _steps(folder / name / run, state, lambda m=model, t=tokens: m(t, labels=t).loss, 4, **source)
        with torch.no_grad():
            logits.append(model(TOKENS).logits)
    return logits


def pretrained_models(folder):
    import peft

    def with_lora(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"]))

    _llama_stages(folder)
    return _llama_under_fsdp1(folder, "full"), _llama_under_fsdp1(folder, "lora", with_lora, use_orig_params=True)


def traced_stages(location):
    """Let torch's tracer cut a model, and save the stages. Return the whole model's weights."""
    from torch.distributed.pipelining import SplitPoint, pipeline

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    pipe = pipeline(model, (torch.ones(2, 3),), split_spec={"1": SplitPoint.BEGINNING})
    restpoint.save(location, {"model": pipe.get_stage_module(dist.get_rank())})
    return weights


def experts(location):
    """Shard a dense layer over four ranks and an expert over each two, and tell if a restore gives each its own."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))

    def build(seed):
        torch.manual_seed(seed)
        dense = nn.Linear(3, 5)
        torch.manual_seed(seed + 1 + mesh["ep"].get_local_rank())
        expert = fully_shard(nn.Linear(5, 3), mesh=mesh["dp"])
        model = fully_shard(nn.Sequential(dense, expert), mesh=init_device_mesh("cpu", (4,)))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), foreach=False)}

    saved, fresh = build(0), build(9)
    _steps(location, saved, lambda: saved["model"](torch.randn(2, 3)).square().sum(), 2)
    _steps(location, fresh, None, 2)
    return engines.held(saved), engines.held(fresh)


def _head_of(seed, mesh, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 3))
    torch.manual_seed(seed)
    model[1].reset_parameters()
    whole = model[1].weight.tolist()
    return fully_shard(model, mesh=mesh, **options), whole


def offloaded_head(folder):
    """Save and restore a head under CPU offload, in a job that has no collectives for the CPU, as with NCCL alone."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("cuda:gloo", init_method=f"file://{folder}/second", rank=rank, world_size=2)
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    try:
        dist.all_reduce(torch.ones(1))
    except RuntimeError as error:
        assert "No backend type associated with device type cpu" in str(error)
    else:
        raise AssertionError("the job has a backend for the CPU")
    (saved, whole), (fresh, _) = (_head_of(n, mesh, offload_policy=CPUOffloadPolicy(pin_memory=False)) for n in (1, 2))
    for model in (saved, fresh):
        with restpoint.Run(folder / "run", {"model": restpoint.trainable(model)}, progress=False) as run:
            list(run.steps(1))
    return whole, torch.equal(saved[1].weight.to_local(), fresh[1].weight.to_local())


def heads_on_stages(location):
    """Train the biases of two stages, and return what this rank held after that, and after a resume."""

    def build():
        model = engines.build("01|23")[0]["model"]
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("bias" in name)
        return {"model": restpoint.trainable(model), "optimizer": torch.optim.SGD(model.parameters(), 0.1)}, model

    (saved, first), (fresh, second) = build(), build()
    _steps(location, saved, lambda: first(torch.randn(2, 5)).sum(), 2)
    _steps(location, fresh, None, 2)
    return [{name: p.tolist() for name, p in model.named_parameters()} for model in (first, second)]


def refused_under_fsdp1(folder):
    """Return the errors for what FSDP1 holds in a way that cannot be saved."""
    model = engines.build("fsdp1 orig")[0]["model"]

    def error_of(state):
        try:
            restpoint.save(folder / "saved", state)
        except restpoint.CheckpointError as error:
            return str(error)

    errors = [error_of({"model": model.module.layers["0"].module}), error_of({"model": restpoint.trainable(model)})]
    with FullyShardedDataParallel.summon_full_params(model):
        errors.append(error_of({"model": model}))
    optimizer = torch.optim.SGD(model.parameters())
    for parameter in model.parameters():
        optimizer.state[parameter] = {"blocks": torch.zeros(1000)}
    return [*errors, error_of({"model": model, "optimizer": optimizer})]
