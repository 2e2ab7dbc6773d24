"""What the real CuPy has, as `list_cupy.py` wrote it down."""

import json
from pathlib import Path

TABLES = json.loads(Path(__file__).with_name("names.json").read_text())
NAMES = {owner: set(names.split()) for owner, names in TABLES["names"].items()}
