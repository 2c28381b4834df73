"""Loaders that give every sample to exactly one rank, and can resume."""
