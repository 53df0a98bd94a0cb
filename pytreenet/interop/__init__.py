"""PyTorch models in, and any model out."""
