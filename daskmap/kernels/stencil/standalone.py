"""A stencil as a CUDA program of its own: the kernel, a host function that sweeps a grid, and a `main` to time it.

The host function, `stencil()`, takes grids of any size. The kernel may spill registers at a forced degree that the
model would reject, or at a very large radius. For sample input, `python benchmarks/stencils_in_c.py j2d5pt` prints one
of the 21 stencils of AN5D's paper as C.
"""

from collections.abc import Iterable, Mapping, Sequence
from string import Template

from daskmap.kernels.codegen.cuda import c_type
from daskmap.kernels.stencil import cuda
from daskmap.kernels.stencil.domain import Domain
from daskmap.kernels.stencil.model import Gpu, rank_configurations

_RANKING_STEPS = 1000
"""The length of the sweep for which the configuration is chosen."""
_PROGRAM = Template("""\
// A stencil with AN5D's temporal blocking, written by daskmap: $degree steps a pass, in blocks of $block threads.
//
//     nvcc -O3 --fmad=false -arch=native FILE.cu && ./a.out $usage STEPS
//
// times it on made-up data. To call stencil() from a program of your own, compile with -DSTENCIL_NO_MAIN.

#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

$kernel
typedef $real real;

#define TRY(call) if (cudaError_t error = (call)) return error

// An array on the GPU, with the grid's extent along the axes that it has, and a stride of 0 along the others.
struct Array {
    real* cells = nullptr;
    long long strides[$rank] = {};
    size_t bytes = sizeof(real);

    Array(const long long* extents, std::vector<int> axes) {
        for (int n = axes.size(); n--;) strides[axes[n]] = bytes, bytes *= extents[axes[n]];
    }
    Array(const Array&) = delete;
    ~Array() { cudaFree(cells); }

    cudaError_t make(const real* host) {
        TRY(cudaMalloc(&cells, bytes));
        return host ? cudaMemcpy(cells, host, bytes, cudaMemcpyHostToDevice) : cudaSuccess;
    }
    void append_to(std::vector<long long>& slots) const {
        slots.push_back((long long)cells);
        slots.insert(slots.end(), strides, strides + $rank);
    }
};

// Takes the grid through so many steps, in place. Arrays are in the host's memory, in row-major order.
// Boundaries: $boundaries.$legend
extern "C" cudaError_t stencil($parameters, long long steps) {
    const long long extents[$rank] = {$extents}, span = $span;
    const long long borders[$rank][2] = {$borders}, useful[$rank] = {$useful};
    if (steps < 0 || *std::min_element(extents, extents + $rank) < 1) return cudaErrorInvalidValue;
    Array even(extents, {$axes}), odd(extents, {$axes})$fields;
    TRY(even.make(grid));
    TRY(odd.make(nullptr));$uploads

    Array *source = &even, *target = &odd;
    for (long long done = 0; done < steps; done += $degree, std::swap(source, target)) {
        std::vector<long long> slots;
        for (const Array* array : {$arrays}) array->append_to(slots);
        unsigned blocks = 1;
        for (int axis = 0; axis < $rank; ++axis) {
            long long extent = extents[axis];
            slots.insert(slots.end(), {extent, borders[axis][0], extent - borders[axis][1], 0, extent});
            blocks *= (extent + useful[axis] - 1) / useful[axis];
        }
        slots.insert(slots.end(), {span, std::min(steps - done, ${degree}ll)});
        std::vector<void*> arguments;
        for (long long& slot : slots) arguments.push_back(&slot);
        TRY(cudaLaunchKernel((const void*)kernel, blocks, $threads, arguments.data(), 0, nullptr));
    }
    return cudaMemcpy(grid, source->cells, source->bytes, cudaMemcpyDeviceToHost);
}

#ifndef STENCIL_NO_MAIN
int main(int count, char** words) {
    long long given[$count] = {}, cells = 1;
    for (int n = 0; n < $count && n + 1 < count; ++n) given[n] = atoll(words[n + 1]);
    if (count != $count + 1 || *std::min_element(given, given + $count) < 1)
        return fprintf(stderr, "usage: %s $usage STEPS\\n", words[0]), 2;
    for (int n = 0; n + 1 < $count; ++n) cells *= given[n];
    std::vector<real> grid(cells), coefficient(cells * $has_fields, 0.1);
    for (long long n = 0; n < cells; ++n) grid[n] = 1 + n % 17 / 16.0;

    cudaFree(nullptr);  // Starts CUDA before the clock.
    auto start = std::chrono::steady_clock::now();
    if (cudaError_t error = stencil($arguments))
        return fprintf(stderr, "%s\\n", cudaGetErrorString(error)), 1;
    std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    double sum = 0;
    for (real cell : grid) sum += cell;
    printf("%.2f Gcell/s, with the copies; mean %.9g\\n", 1e-9 * cells * given[$count - 1] / time.count(), sum / cells);
}
#endif
""")


def generate_program(domain: Domain, fields: Mapping[str, Sequence[int]], degree: int | None) -> str:
    """Return the text of the program, in the configuration that the model ranks first on an H100.

    `fields` has the label and the axes of each coefficient. The domain's extents serve only to rank configurations.
    """
    grid_rank = len(domain.axes)
    domain = domain.transpose(cuda.axis_order(domain.shape))
    configuration = rank_configurations(domain, domain.shape, _RANKING_STEPS, Gpu(), degree)[0]
    degree, block, span = configuration
    rank = len(domain.axes)
    new_axes = rank - grid_rank

    coefficients = [f"coefficient{n}" for n in range(1, len(fields) + 1)]
    extents = [f"extent{axis}" for axis in range(grid_rank)]
    borders = [f"{{{axis.updated.start}, {axis.extent - axis.updated.stop}}}" for axis in domain.axes]
    field_axes = [_comma_list(axis + new_axes for axis in axes) for axes in fields.values()]
    device_fields = [f"&field{n}" for n in range(1, len(fields) + 1)]

    parameters = ["real* grid"]
    parameters += [f"const real* {name}" for name in coefficients]
    parameters += [f"long long {name}" for name in extents]
    arguments = ["grid.data()"]
    arguments += ["coefficient.data()"] * len(fields)
    arguments += [f"given[{n}]" for n in range(grid_rank + 1)]

    return _PROGRAM.substitute(
        kernel=cuda.source(domain, len(fields), configuration),
        real=c_type(domain.update.dtype),
        rank=rank,
        degree=degree,
        block=" x ".join(map(str, block)),
        threads=" * ".join(map(str, block)),
        span=span,
        useful=_comma_list(["span", *domain.update.widen(block, -degree)]),
        borders=_comma_list(borders),
        boundaries=_comma_list(axis.boundary.value for axis in domain.axes[new_axes:]),
        axes=_comma_list(range(rank)),
        extents=_comma_list(["1"] * new_axes + extents),
        parameters=_comma_list(parameters),
        legend="".join(f"\n// {name} is {label}." for name, label in zip(coefficients, fields, strict=True)),
        fields="".join(f", field{n}(extents, {{{axes}}})" for n, axes in enumerate(field_axes, 1)),
        uploads="".join(f"\n    TRY(field{n}.make({name}));" for n, name in enumerate(coefficients, 1)),
        arrays=_comma_list(["source", *device_fields, "target"]),
        count=grid_rank + 1,
        has_fields=1 if fields else 0,
        usage=" ".join(map(str.upper, extents)),
        arguments=_comma_list(arguments),
    )


def _comma_list(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
