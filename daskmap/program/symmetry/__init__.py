"""Which elements of a symmetric tensor are stored, and where. `structure.py` has the whole picture."""
