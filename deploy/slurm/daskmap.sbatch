#!/usr/bin/env bash
#SBATCH --job-name=daskmap
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
#SBATCH --propagate=NONE
#
# Starts a Dask cluster on the job's nodes, with a worker for each GPU, and runs a command in which
# `distributed.Client()` connects to it. docs/deployment.md has the settings.
#
#   sbatch --nodes=4 --gpus-per-node=8 daskmap.sbatch python program.py
#
# It waits for all workers and prints `daskmap doctor` first. The job ends with the command's exit status.
# The command may be `daskmap calibrate`. Set DASK_DASKMAP__CALIBRATION=machine.json for later jobs to use its speeds.

set -euo pipefail
fail() { echo "daskmap.sbatch: $*" >&2; exit 2; }
(($#)) || fail "give the command to run, as in: sbatch daskmap.sbatch python program.py"

# RDMA locks memory, so the nodes keep their own limits and do not take the login node's.
on_each_node=(srun --propagate=NONE --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --cpu-bind=none)
gpus=$("${on_each_node[@]}" bash -c 'echo "${SLURM_GPUS_ON_NODE:-0}"' | awk '{ sum += $1 } END { print sum }')
if ((gpus)); then
    protocol=${DASKMAP_PROTOCOL:-ucx}
    workers=$gpus
    # One command on each node sees all of its GPUs. With a task for each GPU, SLURM would hide them from one
    # another, and tiles could not take NVLink.
    worker=(dask cuda worker --preload daskmap.preload)
    # UCX takes arrays on a GPU only in a process that had a CUDA context first. The command may gather some.
    export DASK_DISTRIBUTED_UCXX__CREATE_CUDA_CONTEXT=${DASK_DISTRIBUTED_UCXX__CREATE_CUDA_CONTEXT:-True}
else
    protocol=${DASKMAP_PROTOCOL:-tcp}
    export UCXPY_PROGRESS_MODE=thread UCXPY_ENABLE_PYTHON_FUTURE=1 # Or UCXX spins on a core that kernels need.
    per_node=${DASKMAP_WORKERS_PER_NODE:-1}
    workers=$((per_node * SLURM_JOB_NUM_NODES))
    worker=(dask worker --nworkers "$per_node" --nthreads $(((SLURM_CPUS_ON_NODE + per_node - 1) / per_node)))
fi
[[ $protocol =~ ^(tcp|tls|ucx)$ ]] || fail "DASKMAP_PROTOCOL must be tcp, tls or ucx, not $protocol"
network=(--protocol "$protocol" ${DASKMAP_INTERFACE:+--interface "$DASKMAP_INTERFACE"} --dashboard-address 127.0.0.1:0)

private=$(mktemp -d "$PWD/.daskmap-job-XXXXXX") # Only its owner can read it, and every node can.
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$private"' EXIT

if [[ $protocol == tls ]]; then
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 90 -subj /CN=daskmap \
        -keyout "$private/key.pem" -out "$private/cert.pem" 2>/dev/null
    export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$private/cert.pem
    for role in SCHEDULER WORKER CLIENT; do
        export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$private/cert.pem"
        export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$private/key.pem"
    done
fi

dask scheduler "${network[@]}" --port 0 --scheduler-file "$private/scheduler.json" &
scheduler=$!
until [[ -s $private/scheduler.json ]]; do
    kill -0 "$scheduler" 2>/dev/null || fail "the scheduler did not start"
    sleep 0.5
done
DASK_SCHEDULER_ADDRESS=$(python -c 'import json, sys; print(json.load(sys.stdin)["address"])' <"$private/scheduler.json")
export DASK_SCHEDULER_ADDRESS

"${on_each_node[@]}" --kill-on-bad-exit "${worker[@]}" "${network[@]}" --no-dashboard --death-timeout 120 &
step=$!
python -c 'import distributed, sys
with distributed.Client() as client: client.wait_for_workers(int(sys.argv[1]), timeout=600)' "$workers" &
if ! wait -n || ! kill -0 "$step" 2>/dev/null; then
    fail "the $workers workers did not all start"
fi

daskmap doctor || true
"$@"
