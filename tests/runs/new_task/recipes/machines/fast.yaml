features: {rate: 16000, window: 512, hop: 400, bands: 32, high_hz: 8000}
model: {kind: tfsann, lean: true, widths: [8, 16], decay: 0.99}
steps: 60
batch: 8
learning_rate: 0.02
