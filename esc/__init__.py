"""Environmental sound classification on ESC-10, ESC-50 and UrbanSound8K."""

from pathlib import Path

RECIPES = Path(__file__).parent / "recipes"
