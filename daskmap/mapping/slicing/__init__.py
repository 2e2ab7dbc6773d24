"""Chooses which steps run as chains, and in what blocks."""
