"""`save` and `load`: trees of tensors and plain values as safetensors files."""
