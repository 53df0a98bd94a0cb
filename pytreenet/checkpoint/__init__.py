"""Models as safetensors files. docs/checkpoints.md gives the format."""
