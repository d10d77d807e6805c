"""Metrics, published scores, comparisons and the report. Nothing here imports torch."""
