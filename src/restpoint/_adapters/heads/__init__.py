"""Head files: the trained part of a model in one safetensors file."""
