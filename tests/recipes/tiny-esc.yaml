base: paper
features: {rate: 16000, window: 1024, hop: 1000, bands: 32, high_hz: 8000}
model: {widths: [8, 16]}
steps: 6
batch: 8
learning_rate: 0.02
schedule: one-cycle
compile: false
sample: {}
