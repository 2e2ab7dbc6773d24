"""The leading empirical orthogonal functions (EOFs) of a Zarr dataset that is larger than the cluster, through xarray.

They are the right singular vectors of the weighted anomalies, with a row for each month. The anomalies pass through a
scratch directory, and the SVD reads them twice, a block at a time.
"""

import tempfile
from pathlib import Path

import dask.config
import numpy as np
import xarray as xr

import daskmap as dm

MODES = 3


def sea_temperature(months, latitudes, longitudes):
    """Three patterns that oscillate at different rates, and noise."""
    rng = np.random.default_rng(0)
    lat = xr.DataArray(np.linspace(-60, 60, latitudes), dims="lat")
    lon = xr.DataArray(np.linspace(0, 360, longitudes, endpoint=False), dims="lon")
    time = xr.DataArray(np.arange(months), dims="time")
    noise = xr.DataArray(rng.normal(0, 0.3, (months, latitudes, longitudes)), dims=("time", "lat", "lon"))
    field = noise + 300 - abs(lat) / 3
    for mode in range(1, MODES + 1):
        pattern = np.cos(np.deg2rad(mode * lon)) * np.exp(-((lat / (15 * mode)) ** 2))
        field = field + pattern * np.sin(time / (2 + mode)) * 4 / mode**2
    return xr.Dataset({"sst": field}, {"time": time, "lat": lat, "lon": lon})


def leading_modes(sst):
    """Return the EOFs, their principal components, and the share of the variance that each explains."""
    anomalies = (sst - sst.mean("time")) * np.sqrt(np.cos(np.deg2rad(sst.lat)))
    matrix = anomalies.stack(cell=["lat", "lon"])
    u, s, vh = np.linalg.svd(matrix.data, full_matrices=False)
    modes = {
        "eof": (("mode", "lat", "lon"), vh[:MODES].reshape(MODES, *sst.shape[1:])),
        "pc": (("time", "mode"), u[:, :MODES] * s[:MODES]),
        "explained": ("mode", s[:MODES] ** 2 / (s**2).sum()),
    }
    return xr.Dataset(modes, sst.coords)


def compare(directory, months=96, latitudes=180, longitudes=720, memory=16 << 20):
    """Find the modes with this budget on each of two workers, and print how far they are from NumPy's."""
    path = directory / "sst.zarr"
    encoding = {"sst": {"chunks": (months, 1, longitudes)}}
    sea_temperature(months, latitudes, longitudes).to_zarr(path, encoding=encoding, consolidated=False)

    sst = xr.open_zarr(path, chunked_array_type="daskmap", consolidated=False).sst
    with dask.config.set({"daskmap.scratch": str(directory)}):
        modes = leading_modes(sst).compute(memory=memory)

    print(f"{sst.nbytes / 2**20:.0f} MiB of temperatures, with {memory / 2**20:.0f} MiB on each worker")
    print("shares of the variance:", modes.explained.values.round(3))
    expected = leading_modes(xr.load_dataset(path, engine="zarr", consolidated=False).sst)
    signs = np.sign((modes.eof * expected.eof).sum(["lat", "lon"]))
    modes = modes.assign(eof=modes.eof * signs, pc=modes.pc * signs)
    xr.testing.assert_allclose(modes, expected, atol=1e-9)
    for name in modes:
        print(f"{name} differs from NumPy by {float(abs(modes[name] - expected[name]).max()):.1e}")


if __name__ == "__main__":
    with dm.local_cluster(1, 2), tempfile.TemporaryDirectory() as temporary:
        compare(Path(temporary))
