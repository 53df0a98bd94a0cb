"""Speed and memory beside Flax NNX, Equinox and PyTorch. Run `python -m benchmarks --help`."""
