"""A package, so that tests import this one: Devito installs another of the same name."""
