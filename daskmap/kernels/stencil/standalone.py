"""A stencil as a CUDA program of its own: the kernel, a host function that sweeps a grid, and a `main` to time it."""

from collections.abc import Mapping, Sequence
from string import Template

from daskmap.kernels.codegen.cuda import c_type
from daskmap.kernels.stencil import cuda
from daskmap.kernels.stencil.domain import Domain
from daskmap.kernels.stencil.model import Gpu, ranked

_STEPS = 1000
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


def program(domain: Domain, fields: Mapping[str, Sequence[int]], degree: int | None) -> str:
    """`fields` has a label and the axes of each coefficient. The domain's extents serve only to rank configurations."""
    rank, domain = len(domain.axes), domain.along(cuda.order_for(domain.shape))
    degree, block, span = configuration = ranked(domain, domain.shape, _STEPS, Gpu(), degree)[0]
    extra = len(domain.axes) - rank
    names = [f"coefficient{n}" for n in range(1, len(fields) + 1)]
    extents = [f"extent{axis}" for axis in range(rank)]
    borders = (f"{{{axis.updated.start}, {axis.extent - axis.updated.stop}}}" for axis in domain.axes)
    shapes = (_listed(*(axis + extra for axis in axes)) for axes in fields.values())
    return _PROGRAM.substitute(
        kernel=cuda.source(domain, len(fields), configuration),
        real=c_type(domain.update.dtype),
        rank=len(domain.axes),
        degree=degree,
        block=" x ".join(map(str, block)),
        threads=" * ".join(map(str, block)),
        span=span,
        useful=_listed("span", *domain.update.widened(block, -degree)),
        borders=_listed(*borders),
        boundaries=_listed(*(axis.boundary.value for axis in domain.axes[extra:])),
        axes=_listed(*range(len(domain.axes))),
        extents=_listed(*[1] * extra, *extents),
        parameters=_listed("real* grid", *(f"const real* {n}" for n in names), *(f"long long {e}" for e in extents)),
        legend="".join(f"\n// {name} is {label}." for name, label in zip(names, fields, strict=True)),
        fields="".join(f", field{n}(extents, {{{axes}}})" for n, axes in enumerate(shapes, 1)),
        uploads="".join(f"\n    TRY(field{n}.make({name}));" for n, name in enumerate(names, 1)),
        arrays=_listed("source", *(f"&field{n}" for n in range(1, len(names) + 1)), "target"),
        count=rank + 1,
        has_fields=int(bool(fields)),
        usage=" ".join(map(str.upper, extents)),
        arguments=_listed(
            "grid.data()", *["coefficient.data()"] * len(fields), *(f"given[{n}]" for n in range(rank + 1))
        ),
    )


def _listed(*items: object) -> str:
    return ", ".join(map(str, items))
