"""User-defined networks and losses, which the tests pass to --network and --loss."""

import torch
from torch import nn
from torch.nn import functional


class Framewise(nn.Module):
    def __init__(self, bands, classes, width=16):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(bands, width, 3, padding=1), nn.BatchNorm1d(width)
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(width, classes)

    def forward(self, features):
        return self.head(self.dropout(self.norm(self.convolution(features.mT)).relu().mT)) - 3


class Recurrent(nn.Module):
    """A clip-level network with edge cases: a lazy layer, tied and unused weights, and a data-dependent branch."""

    def __init__(self, bands, classes, nHidden=8):
        super().__init__()
        self.lstm, self.head = nn.LSTM(bands, nHidden, batch_first=True), nn.LazyLinear(classes)
        self.tied, self.unused = self.lstm, nn.Conv2d(8, 8, 3)

    def forward(self, features):
        if features.abs().max() > 1e9:
            features = features * 0
        return self.head(self.lstm(features)[0].mean(1))


def scaled_bce(logits, targets, scale=1):
    return scale * functional.binary_cross_entropy_with_logits(logits, targets)


class Weighted(nn.Module):
    def __init__(self, positives):
        super().__init__()
        self.register_buffer("weight", torch.tensor(float(positives)))

    def forward(self, logits, targets):
        return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=self.weight)
