"""DCASE 2019 Task 5: urban sound tagging on SONYC-UST."""

from pathlib import Path

RECIPES = Path(__file__).parent / "recipes"
