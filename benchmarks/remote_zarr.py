"""Reading and writing Zarr on S3 with latency on each request, beside dask.array on the same workers.

The server is MinIO on loopback, which `make s3-server` installs. It and the proxy share this host's cores.
"""

import argparse
import logging
import os
import tempfile
import time

import dask.array as da
import fsspec
import numpy as np
import zarr
from local_s3 import environment, run_minio, run_proxy, storage_options
from printing import print_host, print_row
from timing import seconds_of

import daskmap as dm

WORKERS = 2
SOURCE = "s3://benchmark/source.zarr"


def read_by_daskmap(expected):
    np.testing.assert_allclose(dm.load(SOURCE).sum().compute(spread=True), expected)


def read_by_dask(expected):
    np.testing.assert_allclose(da.from_zarr(SOURCE).sum().compute(), expected)


def write_by_daskmap(tensor, url):
    tensor.to_zarr(url, spread=True)


def write_by_dask(array, url):
    array.to_zarr(url)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=6144, help="rows and columns of the float64 matrix")
    parser.add_argument("--chunks", type=int, nargs="+", default=[256, 1024], help="rows and columns of a chunk")
    parser.add_argument("--latency", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many runs counts")
    parser.add_argument("--reads-only", action="store_true", help="for a daskmap that cannot write to a URL")
    return parser.parse_args()


def compare(proxy, arguments):
    matrix = np.random.default_rng(0).random((arguments.size,) * 2)
    direct = storage_options(proxy.upstream_port)
    server = fsspec.filesystem("s3", use_listings_cache=False, **direct)
    server.mkdir("benchmark")

    def measure(name, contender, *given):
        proxy.reset(lambda request: time.sleep(arguments.latency))
        seconds = seconds_of(contender, *given)
        return seconds, name, len(proxy.started), proxy.most_in_flight

    def report(measurements):
        seconds, name, requests, in_flight = min(measurements)
        print_row(name, seconds, round(matrix.nbytes / seconds / 1e6), requests, in_flight)

    def measure_write(name, contender, data):
        url = "s3://benchmark/written.zarr"
        measurement = measure(name, contender, data, url)
        np.testing.assert_array_equal(zarr.open_array(url, mode="r", storage_options=direct)[-1], matrix[-1])
        server.rm(url, recursive=True)
        return measurement

    rounds = range(arguments.rounds)
    print_row("", "s", "MB/s", "requests", "most chunks in flight", heading=True)
    for chunk in arguments.chunks:
        zarr.create_array(SOURCE, data=matrix, chunks=(chunk, chunk), overwrite=True, storage_options=direct)
        for name, contender in {"daskmap": read_by_daskmap, "dask.array": read_by_dask}.items():
            report([measure(f"read {chunk}² chunks, {name}", contender, matrix.sum()) for _ in rounds])
    if arguments.reads_only:
        return
    tensor = dm.asarray(matrix).persist(spread=True)
    dm.wait(tensor)
    report([measure_write("write, daskmap", write_by_daskmap, tensor) for _ in rounds])
    for chunk in arguments.chunks:
        array = tensor.to_dask().rechunk(chunk).persist()
        array.sum().compute()
        report([measure_write(f"write {chunk}² chunks, dask.array", write_by_dask, array) for _ in rounds])


def main():
    arguments = parse_arguments()
    print_host()
    print(f"{arguments.size}² float64 on {WORKERS} workers, with {1000 * arguments.latency:.0f} ms a request.\n")
    with tempfile.TemporaryDirectory() as directory, run_minio(directory) as port, run_proxy(port) as proxy:
        options = storage_options(proxy.server_port)
        os.environ.update(environment(proxy.server_port))
        os.environ.update(AWS_ACCESS_KEY_ID=options["key"], AWS_SECRET_ACCESS_KEY=options["secret"])
        with dm.local_cluster(1, WORKERS, silence_logs=logging.CRITICAL):
            compare(proxy, arguments)


if __name__ == "__main__":
    main()
