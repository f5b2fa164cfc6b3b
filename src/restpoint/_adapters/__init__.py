"""Weights that need a base model: PEFT and LyCORIS adapters, `trainable` and heads.

    details, names, files, detect   how such weights are stored
    parts, updates, effect, merge   what they do to their base, worked out in NumPy
    experts, kohya                  where in the base a LoRA on fused experts, or one of kohya's, belongs
    loadable                        whether PEFT can load them
    fingerprints/                   whether a base is the one that they were trained on
    entries/, settings              saving and restoring live models
    heads/                          `save_head` and `load_head`

Only entries/ and the two `live` modules import torch.
"""
