"""Trains models from a data set and a recipe, and writes them to a run directory."""
