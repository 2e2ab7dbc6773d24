# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t daskmap:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t daskmap:cuda13 .    # or --build-arg CUDA=12

# The UCX among Python's packages is built without RDMA.
FROM mambaorg/micromamba:2 AS ucx
USER root
RUN micromamba create --yes --prefix /opt/ucx --channel conda-forge "ucx>=1.21"

FROM python:3.11-slim AS base
RUN useradd --create-home --uid 1000 dask
ENV PIP_NO_CACHE_DIR=1
COPY pyproject.toml README.md /src/
COPY daskmap /src/daskmap
WORKDIR /home/dask

# CUDA's libraries come as wheels, and NVIDIA's container runtime brings the driver.
FROM base AS cuda
ARG CUDA=13
COPY --from=ucx /opt/ucx /opt/ucx
RUN pip install "/src[cuda${CUDA}]" "cutensor-cu${CUDA}" bokeh h5py jupyterlab
# Some Kubernetes services mount the driver under /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/opt/ucx/lib:/usr/local/nvidia/lib64 \
    RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
CMD ["daskmap", "doctor"]

FROM base AS cpu
RUN pip install /src bokeh h5py jupyterlab
USER 1000
CMD ["daskmap", "doctor"]
