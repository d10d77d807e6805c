"""Feature extractors, networks, backbones and pooling. Their settings, in `config`, do not import torch."""
