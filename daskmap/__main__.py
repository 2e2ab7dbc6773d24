"""Runs the `daskmap` command as `python -m daskmap`."""

from daskmap.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
