"""Fine-tune a diffusion model on Modal, where a preempted container is retried, and ship one step as a pipeline.

    modal run --detach examples/modal_app.py::train --name stripes --base ORG/MODEL --steps 2000
    modal run examples/modal_app.py::ship --name stripes --base ORG/MODEL --step 1500

ORG/MODEL is an unconditional Diffusers pipeline on the Hub, with a unet/ folder.
The tests run both functions locally. This file has never been run on Modal's service.
"""

import modal

WORK, HUB_CACHE = "/training", "/hub-cache"

work = modal.Volume.from_name("restpoint-example", create_if_missing=True)
hub_cache = modal.Volume.from_name("hub-cache", create_if_missing=True)
image = (
    modal.Image.debian_slim()
    .uv_pip_install("torch", "diffusers", "accelerate")
    # restpoint is copied in as source, so its dependencies are installed by name.
    .uv_pip_install("ml_dtypes", "msgspec", "numpy", "psutil", "tqdm", "typer", "typing_extensions")
    .uv_pip_install("xxhash", "zlib-ng")
    .env({"HF_HOME": HUB_CACHE})
    .add_local_python_source("restpoint")
)
# The Hub cache has a Volume of its own: a loaded model keeps its files open, and an open file fails a reload.
app = modal.App("restpoint-example", image=image, volumes={WORK: work, HUB_CACHE: hub_cache})


def stripes(count, channels, size):
    """Images of random stripes. Put your own data here."""
    import torch

    phase, frequency = torch.rand(2, count, channels, 1, 1)
    return torch.sin(6.28 * phase + frequency * torch.arange(size)).expand(-1, -1, size, -1)


# With one container at a time, a run has one writer: a Volume has no locks.
@app.function(gpu="L4", timeout=3600, retries=modal.Retries(max_retries=10, initial_delay=0.0), max_containers=1)
def train(name: str, base: str, steps: int = 2000, every: int = 250):
    import torch
    from diffusers import DDPMPipeline

    import restpoint
    from restpoint.integrations.modal import on_volume

    torch.manual_seed(0)
    pipeline = DDPMPipeline.from_pretrained(base)
    unet = pipeline.unet.to("cuda" if torch.cuda.is_available() else "cpu").train()
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-5)

    state = {"model": unet, "optimizer": optimizer}
    with restpoint.Run(on_volume(work, f"{WORK}/runs/{name}"), state, every=every, keep=4) as run:
        for _ in run.steps(steps):  # A retry resumes from the newest checkpoint.
            images = stripes(2, unet.config.in_channels, unet.config.sample_size).to(unet.device)
            noise = torch.randn_like(images)
            times = torch.randint(pipeline.scheduler.config.num_train_timesteps, (len(images),), device=unet.device)
            guess = unet(pipeline.scheduler.add_noise(images, noise, times), times).sample
            loss = torch.nn.functional.mse_loss(guess, noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)


@app.function(timeout=1800)
def ship(name: str, base: str, step: int):
    import restpoint
    from restpoint.integrations.modal import on_volume

    checkpoint = restpoint.open(on_volume(work, f"{WORK}/runs/{name}"), step=step)
    checkpoint.export(on_volume(work, f"{WORK}/pipelines/{name}-{step}"), base=base)
