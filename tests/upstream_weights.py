"""Weights files in EfficientAT's upstream layout, built from torchvision's MobileNetV3 with random weights."""

import io
import re

import pytest
import torch
from torch import nn


def build_reference_network(width_multiplier):
    """Return a network with unfolded batch normalisation, whose statistics keep the activations from vanishing."""
    mobilenet = pytest.importorskip("torchvision.models.mobilenetv3")
    torch.manual_seed(0)
    architecture = mobilenet._mobilenet_v3_conf("mobilenet_v3_large", width_multiplier)
    network = mobilenet.MobileNetV3(*architecture, num_classes=527)
    network.features[0][0] = nn.Conv2d(1, network.features[0][0].out_channels, 3, 2, 1, bias=False)
    for layer in network.modules():
        if hasattr(layer, "scale_activation"):
            layer.scale_activation = nn.Sigmoid()
            layer.fc1.reset_parameters()
            layer.fc2.reset_parameters()
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            nn.init.uniform_(layer.weight, 0.5, 1.5)
            nn.init.normal_(layer.bias, std=0.3)
    with torch.no_grad():
        network(torch.randn(4, 1, 128, 96) * torch.rand(4, 1, 128, 1))
    return network.eval()


def serialize_upstream_weights(network):
    """Return the bytes of a .pt file that has the network's tensors under their upstream names."""
    tensors = {}
    for key, tensor in network.state_dict().items():
        key = key.replace("classifier.0", "classifier.2").replace("classifier.3", "classifier.5")
        if ".fc" in key:
            key, tensor = re.sub(r"\.(fc\d)", r".conc_se_layers.0.\1", key), tensor.squeeze()
        tensors[key] = tensor
    return serialize(tensors)


def serialize(value):
    torch.save(value, content := io.BytesIO())
    return content.getvalue()
