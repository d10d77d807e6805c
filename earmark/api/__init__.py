"""The Python API that `earmark` exports. The commands call these functions and print their results."""
