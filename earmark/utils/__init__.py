"""Files, downloads, tables, YAML, plots, tensors, text escaping, errors and logging."""
