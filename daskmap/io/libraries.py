"""Recognises the objects of libraries that daskmap does not import."""

import sys


def is_instance(value: object, module: str, kind: str) -> bool:
    """Test a type without importing its library. One that is not imported has made no objects."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, getattr(library, kind))
