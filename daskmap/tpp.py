"""Tensor Processing Primitives: eager kernels on single tiles, NumPy's or CuPy's, dispatched once and called often.

A primitive such as `relu` is not called on arrays. `dispatch` makes a `Kernel` of it, or of an equation that combines
several, for arguments that a `Tile` or a `Batch` describes. The kernel is then called on arrays. See docs/tpp.md.

Examples
--------
>>> x = np.array([[-1.0, 2.0]])
>>> kernel = tpp.dispatch(lambda x: tpp.relu(x) + 1, x)
>>> kernel(x)
array([[1., 3.]])
"""

from daskmap.kernels.tpp.dispatch import dispatch
from daskmap.kernels.tpp.kernel import Kernel
from daskmap.kernels.tpp.primitives import (
    add,
    brgemm,
    compare,
    convert,
    copy,
    dequantize,
    div,
    dropout,
    dropout_backward,
    elu,
    elu_backward,
    exp,
    gather,
    gelu,
    gelu_backward,
    gemm,
    increment,
    join,
    leaky_relu,
    leaky_relu_backward,
    log,
    maximum,
    minimum,
    mul,
    multiply_add,
    negate,
    pad,
    quantize,
    reciprocal,
    reduce_max,
    reduce_min,
    reduce_sum,
    reduce_sum_of_squares,
    relu,
    relu_backward,
    replicate,
    rsqrt,
    scatter,
    select,
    sigmoid,
    sigmoid_backward,
    split,
    sqrt,
    square,
    sub,
    tanh,
    tanh_backward,
    transpose,
    vnni_pack,
    zero,
)
from daskmap.kernels.tpp.tiles import Batch, Tile

__all__ = [
    "Batch", "Kernel", "Tile", "add", "brgemm", "compare", "convert", "copy", "dequantize", "dispatch", "div",
    "dropout", "dropout_backward", "elu", "elu_backward", "exp", "gather", "gelu", "gelu_backward", "gemm", "increment",
    "join", "leaky_relu", "leaky_relu_backward", "log", "maximum", "minimum", "mul", "multiply_add", "negate", "pad",
    "quantize", "reciprocal", "reduce_max", "reduce_min", "reduce_sum", "reduce_sum_of_squares", "relu",
    "relu_backward", "replicate", "rsqrt", "scatter", "select", "sigmoid", "sigmoid_backward", "split", "sqrt",
    "square", "sub", "tanh", "tanh_backward", "transpose", "vnni_pack", "zero",
]  # fmt: skip
