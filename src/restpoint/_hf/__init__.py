"""What restpoint knows of Transformers and Diffusers."""
