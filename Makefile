# Each target sets up what it needs. .venv has the newest Dask, .venv-pinned the one that Dask-CUDA pins, and
# .venv-cuda13 has Dask-CUDA itself.
PYTHON ?= python3
CUDA ?= 13
BIN := .venv/bin
CUDA_BIN := .venv-cuda$(CUDA)/bin
READY := .venv/ready
PINNED_READY := .venv-pinned/ready
CUDA_READY := .venv-cuda$(CUDA)/ready
TOOLS_READY := .tools/ready
S3_READY := .tools-s3/ready
HAS_GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 '^GPU')
ON_CPUS := CUDA_VISIBLE_DEVICES=
# Two processes of tests share the cores, so OpenBLAS's idle threads should sleep and not spin.
test test-slow test-release test-rest test-pinned: export OPENBLAS_THREAD_TIMEOUT = 4

.PHONY: demo test test-slow test-release test-rest test-pinned test-fresh test-deploy gpu-check has-gpu lint bench s3-server

# On a host with a GPU, its workers are Dask-CUDA's.
demo: $(if $(HAS_GPU),$(CUDA_READY),$(READY))
	$(if $(HAS_GPU),$(CUDA_BIN),$(BIN))/python examples/mp2.py

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not release and not deploy"

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# The tests and the benchmark of remote Zarr need this. It needs micromamba.
s3-server: $(S3_READY)

test-release: $(READY)
	$(BIN)/pytest -q -n 2 -m release

# Both test-slow and test-release in one session, so that no core waits for one long test.
test-rest: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m "slow or release"

# The tests of how daskmap uses Dask. TESTS=tests runs all the others too.
CLUSTER_TESTS := cluster dask_arrays doctor faults housekeeping jit memory persist progress
test-pinned: $(PINNED_READY)
	.venv-pinned/bin/pytest -q -n 2 --dist worksteal -m "not deploy" $(or $(TESTS),$(CLUSTER_TESTS:%=tests/test_%.py))

# The property tests, on examples that no earlier run has seen. A failure prints how to repeat it.
test-fresh: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal -m hypothesis --hypothesis-profile=fresh $(TESTS)

test-deploy: $(CUDA_READY) $(TOOLS_READY)
	$(ON_CPUS) PATH="$(CURDIR)/$(CUDA_BIN):$(CURDIR)/.tools/bin:$$PATH" tests/deploy/run pytest -q tests/deploy

# With WHEELS, a folder, it uses $(PYTHON) and those wheels, and fetches nothing. STAGES names some of the stages.
gpu-check:
ifdef WHEELS
	$(PYTHON) benchmarks/gpu_check.py --wheels "$(WHEELS)" $(GPU_CHECK_OPTIONS) $(STAGES)
else
	$(MAKE) has-gpu $(CUDA_READY)
	$(CUDA_BIN)/python benchmarks/gpu_check.py $(GPU_CHECK_OPTIONS) $(STAGES)
endif

has-gpu:
	$(if $(HAS_GPU),@true,@echo "There is no GPU here, so nothing was checked."; exit 1)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: export DASK_DASKMAP__PLAN_CACHE = False
bench: $(READY)
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/ccsd.py
	$(BIN)/python benchmarks/loops.py
	$(BIN)/python benchmarks/versus_dask_array.py
	$(BIN)/python benchmarks/cp_als.py
	$(BIN)/python benchmarks/slicing.py
	$(BIN)/python benchmarks/fitted_mp2.py
	$(BIN)/python benchmarks/coupled_cluster.py
	$(BIN)/python benchmarks/dmrg.py
	$(BIN)/python benchmarks/chains.py
	$(BIN)/python benchmarks/equations.py
	$(BIN)/python benchmarks/gemm_batch.py
	$(BIN)/python benchmarks/stencils_on_workers.py
	$(BIN)/python benchmarks/ttm.py
	$(BIN)/python benchmarks/linalg.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/plan_quality.py
	$(BIN)/python benchmarks/real_programs.py
	$(BIN)/python benchmarks/binding_budgets.py --processes 2
	$(BIN)/python benchmarks/predictions.py
	$(BIN)/python benchmarks/out_of_core.py
	$(BIN)/python benchmarks/slices.py
	$(BIN)/python benchmarks/scans.py
	$(BIN)/python benchmarks/fft.py
	$(BIN)/python benchmarks/shuffle.py
	$(BIN)/python benchmarks/float32_sums.py
	$(BIN)/python benchmarks/climate.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/persist_loop.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q daskmap
	touch $@

$(PINNED_READY): pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[dev]" "rapids-dask-dependency>=26.10"
	touch $@

$(CUDA_READY): pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(CUDA_BIN)/pip install --quiet --editable ".[dev,deploy,cuda$(CUDA)]" cutensor-cu$(CUDA)
	touch $@

# It needs root on Debian or Ubuntu, and micromamba.
$(TOOLS_READY):
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
		iproute2 munge openssl slurm-client slurmctld slurmd >/dev/null
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge \
		etcd kubernetes-client kubernetes-helm kubernetes-server
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)/ucx" --channel conda-forge "ucx>=1.21"
	touch $@

$(S3_READY):
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge minio-server
	touch $@
