"""Importing this turns off the cache of plans on disk, here and in child processes, so that first calls search."""

import os
import sys

os.environ["DASK_DASKMAP__PLAN_CACHE"] = "False"
if "dask" in sys.modules:  # It has read the environment already.
    sys.modules["dask"].config.set({"daskmap.plan-cache": False})
