"""The version, where every package can see it."""

VERSION = "0.1.0"
