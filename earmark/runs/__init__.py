"""Recipes, the run directory, its networks and predictions, and the Task interface."""
