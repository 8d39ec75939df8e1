"""One layer of a real model, read from safetensors."""
