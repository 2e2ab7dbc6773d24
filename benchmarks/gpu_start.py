"""How each GPU benchmark starts."""

import argparse

import cupy


def is_small_run(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs; nothing is written")
    return parser.parse_args().small


def gpu_name():
    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
