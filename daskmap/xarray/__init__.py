"""The chunk manager through which xarray opens, computes and writes Tensors. xarray finds it by an entry point."""

from daskmap.xarray.manager import DaskmapManager

__all__ = ["DaskmapManager"]
