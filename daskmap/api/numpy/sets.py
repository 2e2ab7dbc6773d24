"""Distinct elements, and membership."""
