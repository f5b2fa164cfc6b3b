"""Training engines that keep a model's tensors in a form of their own, such as DeepSpeed and FSDP1."""
