"""How `dm.local_cluster` sets up UCX."""

import pytest

import daskmap as dm
from daskmap.runtime.cluster.admin.launch import ucx_settings
from daskmap.runtime.cluster.workers import hardware


def test_ucx_settings_follow_the_ports_that_are_active_and_open_to_us(tmp_path, monkeypatch):
    def turned_on(**where):
        settings = ucx_settings(hardware.links(), **{"shares_gpus": False, "is_on_loopback": False} | where)
        return [name.removeprefix("enable_") for name, is_on in settings.items() if is_on]

    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(hardware, "gpu_count", lambda: 1)
    monkeypatch.setattr(hardware, "is_installed", lambda module: True)
    monkeypatch.setattr(hardware.ucx, "modules", lambda: {"cuda", "ib", "rdmacm"})
    for card, state in (("mlx5_0", "1: DOWN"), ("mlx5_1", "4: ACTIVE")):
        (port := tmp_path / "sys/class/infiniband" / card / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
    assert turned_on() == ["tcp_over_ucx"]
    assert turned_on(shares_gpus=True) == ["tcp_over_ucx", "nvlink"]
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    for device in ("uverbs1", "rdma_cm"):
        (tmp_path / "dev/infiniband" / device).touch()
    assert hardware.links().rdma_ports == ("mlx5_1:1",)
    assert turned_on() == ["tcp_over_ucx", "infiniband", "rdmacm"]
    assert turned_on(is_on_loopback=True) == ["tcp_over_ucx", "infiniband"]
    monkeypatch.setattr(hardware.ucx, "modules", lambda: {"cuda"})
    assert turned_on() == ["tcp_over_ucx"]


def test_ucx_without_ucxx_says_what_to_install(monkeypatch):
    monkeypatch.setattr(hardware, "is_installed", lambda module: False)
    with pytest.raises(dm.DaskmapError, match="cuda12 or cuda13"), dm.local_cluster(protocol="ucx"):
        pass
