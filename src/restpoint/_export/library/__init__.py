"""Has Transformers, Diffusers, PEFT or LyCORIS load a whole model, where streaming cannot give the answer.

`recipe` puts a model's files on disk, without torch. `load` builds the model from them, and `probes` runs it. A smoke
test uses them to compare an export with its source, and `merge` for the methods that restpoint does not stream.
"""
