"""The formats of other tools that restpoint reads.

To add one, write a module here with a subclass of ForeignReader, and put the class in FORMATS. Its `traits` say
whether a run may continue from it, and its `convert_state` how its RNG and other state become ours.
"""

from restpoint._foreign.base import ForeignReader
from restpoint._foreign.formats import (
    accelerate,
    acestep,
    cosmos,
    dcp,
    dcp_safetensors,
    dcp_writers,
    lightning,
    models,
    pipeline,
    saved,
    torchscript,
    trainer,
    verl,
)
from restpoint._foreign.formats.deepspeed.reader import DeepSpeedReader

FORMATS: list[type[ForeignReader]] = [
    pipeline.PipelineReader,
    cosmos.CosmosReader,
    trainer.TrainerReader,
    acestep.AceStepReader,
    accelerate.AccelerateReader,
    DeepSpeedReader,
    verl.VerlReader,
    dcp_writers.ShardedLightningReader,
    dcp_writers.MegatronReader,
    dcp.DcpReader,
    dcp_safetensors.RankSafetensorsReader,
    models.ModelReader,
    torchscript.TorchScriptReader,
    lightning.LightningReader,
    saved.SavedReader,
]
"""The first that recognises a folder or a file reads it, so the more particular come first.

ModelReader takes any model folder and any safetensors file, and SavedReader any torch.save file.
"""
