"""The public faces. Their names are exported by `daskmap` itself."""
