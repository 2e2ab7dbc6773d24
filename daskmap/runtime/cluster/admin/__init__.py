"""Starts, connects to, examines and calibrates clusters."""
