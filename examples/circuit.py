"""One amplitude of a random quantum circuit on a grid of qubits. It needs cotengra, which finds the order.

cotengra contracts pair by pair through autoray. The pairs stay lazy, so the whole network is mapped as one program.
"""

import cotengra
import numpy as np
from scipy.stats import unitary_group

import daskmap as dm


def brickwork(side, depth, rng):
    """Random gates on neighbouring qubits, across and down in turn."""
    grid = np.arange(side * side).reshape(side, side)
    for layer in range(depth):
        lines, start = (grid, grid.T)[layer % 2], layer // 2 % 2
        for pair in zip(lines[:, start:-1:2].flat, lines[:, start + 1 :: 2].flat, strict=True):
            yield unitary_group.rvs(4, random_state=rng).reshape(2, 2, 2, 2), pair


def network(gates, qubits):
    """Of <0|U|0>. The gates at either end of a wire take its 0 at once."""
    depths, tensors = [0] * qubits, []
    for gate, pair in gates:
        tensors.append((gate, [(q, depths[q] + 1) for q in pair] + [(q, depths[q]) for q in pair]))
        for q in pair:
            depths[q] += 1
    for gate, wires in tensors:
        is_inner = [0 < depth < depths[q] for q, depth in wires]
        kept = [wire for wire, inner in zip(wires, is_inner, strict=True) if inner]
        yield gate[tuple(slice(None) if inner else 0 for inner in is_inner)], kept


def by_state_vector(gates, qubits):
    state = np.zeros([2] * qubits, complex)
    state.flat[0] = 1
    for gate, pair in gates:
        state = np.moveaxis(np.tensordot(gate, state, ((2, 3), pair)), (0, 1), pair)
    return state.flat[0]


def compare(side, depth):
    gates = list(brickwork(side, depth, np.random.default_rng(0)))
    arrays, wires = zip(*network(gates, side * side), strict=True)
    amplitude = cotengra.array_contract([dm.asarray(each) for each in arrays], wires, (), optimize="greedy")
    run = dm.plan(amplitude, into="client", spread=True).run()
    (ours,) = run.results
    error = abs(ours / by_state_vector(gates, side * side) - 1)
    print(f"{len(gates)} gates on {run.devices_used} devices: {ours:.6g}; differs from NumPy's by {error:.1e}")


if __name__ == "__main__":
    with dm.local_cluster(nodes=2, devices_per_node=2):
        compare(side=4, depth=8)
