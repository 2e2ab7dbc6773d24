"""Running real commands and services, apart from the host's own."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
from waiting import eventually

HEAD = "10.99.0.1"

_IS_APART = os.environ.get("IN_TEST_NAMESPACES") == "1"
MARKS = [pytest.mark.deploy, pytest.mark.skipif(not _IS_APART, reason="needs tests/deploy/run; see `make test-deploy`")]

ENVIRONMENT = {
    "UCX_TCP_CM_REUSEADDR": "y",
    "DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC": "1",  # With this, Dask-CUDA starts without a GPU.
}


until = partial(eventually, seconds=90, pause=0.3)


def output_of(*command, env=None, check=True, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | ENVIRONMENT | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=150,
        **options,
    )
    assert not (check and done.returncode), done.stdout
    return done.stdout


def python(code, **options):
    return output_of(sys.executable, "-c", code, **options)


@contextlib.contextmanager
def services():
    """Gives a function that starts one. Each is killed at the end, since UCX's workers can hang as they close."""
    started = []

    def start(*command, env=None, **options):
        variables = os.environ | ENVIRONMENT | (env or {})
        started.append(subprocess.Popen(list(map(str, command)), env=variables, start_new_session=True, **options))

    try:
        yield start
    finally:
        for process in started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
