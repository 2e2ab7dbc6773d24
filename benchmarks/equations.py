"""Fused equations beside NumPy, numexpr and JAX, on one core; and how long a cold compile takes.

Every contender allocates its result, except that JAX's inputs and results stay its own arrays.
"""

import os
import sys
import tempfile

import jax
import numexpr
import numpy as np
from fused_equations import EXAMPLES, chain
from printing import print_host, print_row
from timing import best_seconds, in_a_new_process, seconds_of

from daskmap import tpp

SHAPES = [(128, 512), (1024, 1024), (4096, 4096)]


def softmax(xp, x):
    powers = xp.exp(x - x.max(1, keepdims=True))
    powers /= powers.sum(1, keepdims=True)
    return powers


def layer_norm(xp, x, scale, shift):
    centred = x - x.mean(1, keepdims=True)
    centred *= 1 / xp.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5)
    centred *= scale
    centred += shift
    return centred


def numexpr_softmax(x):
    """Its own reductions are slower than NumPy's, so it uses those."""
    powers = numexpr.evaluate("exp(x - top)", {"x": x, "top": x.max(1, keepdims=True)})
    return numexpr.evaluate("p / total", {"p": powers, "total": powers.sum(1, keepdims=True)}, out=powers)


def numexpr_layer_norm(x, scale, shift):
    names = {"x": x, "mean": x.mean(1, keepdims=True), "scale": scale, "shift": shift}
    squares = numexpr.evaluate("(x - mean) ** 2", names)
    names["factor"] = 1 / np.sqrt(squares.mean(1, keepdims=True) + 1e-5)
    return numexpr.evaluate("(x - mean) * factor * scale + shift", names, out=squares)


def numexpr_chain(x, y):
    return numexpr.evaluate("tanh(x * y + half) * x - y", {"x": x, "y": y, "half": np.float32(0.5)})


def cases(shape):
    """For each: the function of an array module, the equation with its parameters, numexpr's form, and the arrays."""
    x, y = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    return {
        "softmax": (softmax, EXAMPLES["softmax"], {}, numexpr_softmax, [x]),
        "layer norm": (layer_norm, EXAMPLES["layer_norm"], {"width": shape[1]}, numexpr_layer_norm, [x, y[0], y[1]]),
        "tanh(xy + ½)x − y": (chain, lambda x, y: chain(tpp, x, y), {}, numexpr_chain, [x, y]),
    }


def race(function, equation, parameters, by_numexpr, arrays):
    kernel, theirs = tpp.dispatch(equation, *arrays, **parameters), [jax.numpy.asarray(each) for each in arrays]
    jitted = jax.jit(lambda *given: function(jax.numpy, *given))
    contenders = [
        lambda: kernel(*arrays),
        lambda: function(np, *arrays),
        lambda: by_numexpr(*arrays),
        lambda: jitted(*theirs).block_until_ready(),
    ]
    for contender in contenders:
        np.testing.assert_allclose(contender(), function(np, *arrays), rtol=1e-4, atol=1e-5)
    return best_seconds(*contenders, least=0.05)


def first_call(name):
    """Seconds to dispatch and call, in a process that has not loaded LLVM yet."""
    assert "llvmlite" not in sys.modules
    x = np.ones((100, 100), np.float32)
    equations = {key: (equation, options, arrays) for key, (_, equation, options, _, arrays) in cases(x.shape).items()}
    equations["GEMM, bias and GELU"] = EXAMPLES["mlp_layer"], {}, [x, x, x[0]]
    equation, parameters, arrays = equations[name]
    return seconds_of(lambda: tpp.dispatch(equation, *arrays, **parameters)(*arrays))


def main():
    print_host()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Before JAX sizes its thread pools.
    numexpr.set_num_threads(1)
    print_row("float32", "shape", "daskmap, ms", "NumPy, ratio", "numexpr, ratio", "JAX, ratio", heading=True)
    for shape in SHAPES:
        for name, case in cases(shape).items():
            ours, *peers = race(*case)
            print_row(name, "{} × {}".format(*shape), f"{ours * 1e3:.3f}", *(each / ours for each in peers))
    print()
    print_row("first call in a process, s", "cold", "from the disk cache", heading=True)
    for name in [*cases((2, 2)), "GEMM, bias and GELU"]:
        with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
            print_row(name, *(in_a_new_process(first_call, name) for _ in range(2)))


if __name__ == "__main__":
    main()
