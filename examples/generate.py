"""Generate text from a checkpoint or an export. It needs only Transformers, which loads the folder directly.

python examples/generate.py runs/lm/checkpoint-400 "The return value"
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder")
parser.add_argument("prompt", nargs="?", default="The return value")
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.folder)
tokenizer = AutoTokenizer.from_pretrained(options.folder)
torch.manual_seed(0)
prompt = tokenizer(options.prompt, return_tensors="pt")
tokens = model.generate(**prompt, max_length=32, do_sample=True, top_k=5, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
