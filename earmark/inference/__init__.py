"""Inference on recordings, and its outputs: tags, events, plots, separated audio and ONNX files."""
