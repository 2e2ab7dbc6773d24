"""Holds the version, in a module that every layer may import."""

VERSION = "0.3.0"
"""Task graphs name daskmap's classes, so a release that moves or changes one needs a new version.
A client then refuses a cluster that could not read its graphs."""
