"""Builds a challenge submission package, and checks one from any source."""
