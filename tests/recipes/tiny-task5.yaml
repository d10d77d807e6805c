base: fast
features: {rate: 16000, window: 1024, hop: 1000, bands: 32, high_hz: 8000}
model: {widths: [16, 32, 32], strides: [[2, 2], [2, 2]], decay: 0.97}
augment: {mask_frames: 4, mask_bands: 2, pitch_bands: 0}  # pitch shifts would blur the masks of pure tones
scenes: null
steps: 12
batch: 8
learning_rate: 0.02
cpu_bfloat16: false
sample: {}
