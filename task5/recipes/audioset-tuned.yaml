# For a larger compute budget: the AudioSet backbone fine-tuned on mixed clips, averaged with the frozen `audioset`.
base: audioset
model:
  frozen: false
  views: [{}, {gain_db: 20}, {tempo: 2, gain_db: 10}, {pitch_bands: 6, gain_db: 10}]
augment: {shift: true, tilt_db: 6, mix: 0.5}
epochs: 20
micro_batch: 8
cpu_bfloat16: false  # depthwise convolutions train twice as fast in float32
partner: audioset
sample: {steps: 100}
