"""Pretrained backbones, and the adapter of user-defined networks."""
