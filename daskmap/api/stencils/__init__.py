"""Stencils, as a step of a program and as a prepared kernel."""
