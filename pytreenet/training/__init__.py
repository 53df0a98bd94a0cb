"""Optimizers, the trainer and its loop."""
