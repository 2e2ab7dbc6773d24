"""The pools that workers get on hosts that only the stand-in can be: with unequal GPUs, MIG slices, or little free."""

import os
import subprocess
import sys

import pytest
from clusters import own_cluster
from gpus import IS_STAND_IN, MARKS

import daskmap as dm

pytestmark = [*MARKS, pytest.mark.slow, pytest.mark.skipif(not IS_STAND_IN, reason="it makes up the GPUs")]

MIB = 1 << 20


def pool_in_mib():
    pool = sys.modules["rmm"].mr.get_current_device_resource()
    return round(pool.initial / MIB), pool.maximum and round(pool.maximum / MIB)


@pytest.mark.parametrize(
    ("environment", "options", "pools", "budget"),
    [
        ({"STAND_IN_GPUS": "80000,10000"}, {}, [(9000, 9000), (72000, 72000)], 8000),
        ({"STAND_IN_GPUS": "80000,10000,10000", "CUDA_VISIBLE_DEVICES": "MIG-1,MIG-2"}, {}, [(9000, 9000)] * 2, 8000),
        ({"STAND_IN_GPUS": "10000,10000"}, {"rmm_maximum_pool_size": "900 MiB"}, [(900, 900)] * 2, 800),
        ({"STAND_IN_GPUS": "10000,10000"}, {"device_memory_limit": "800 MiB"}, [(900, 900)] * 2, 800),
        ({"STAND_IN_GPUS": "10000,10000", "STAND_IN_TAKEN": "4988"}, {}, [(4500, 4500)] * 2, 4000),
    ],
    ids=["unequal GPUs", "MIG", "a small maximum", "a small limit", "partly taken"],
)
def test_each_worker_has_a_pool_that_suits_its_gpu_and_slack_beside_the_budget(
    environment, options, pools, budget, monkeypatch
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("cupy._gpus.SIZES", [int(each) * MIB for each in environment["STAND_IN_GPUS"].split(",")])
    with own_cluster(1, None, **{"device_memory_limit": None} | options) as client:
        assert sorted(client.run(pool_in_mib).values()) == pools
        assert round(dm.Machine.from_client(client).device_memory / MIB) == budget


def test_the_preload_takes_its_size_from_dasks_configuration():
    code = """
import types, rmm
import daskmap.preload

worker = types.SimpleNamespace(preloads=[types.SimpleNamespace(name="dask_cuda.initialize")], plugins={})
daskmap.preload.dask_setup(worker)
print(vars(rmm.mr.get_current_device_resource()))
"""
    settings = {"STAND_IN_GPUS": "80000,10000", "CUDA_VISIBLE_DEVICES": "1", "DASK_DASKMAP__RMM_POOL_SIZE": "0.5"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, text=True)
    assert printed == f"{ {'initial': 5000 * MIB, 'maximum': 9000 * MIB} }\n"
