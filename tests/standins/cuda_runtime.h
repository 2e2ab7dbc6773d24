// As much of CUDA's runtime as an emitted program uses, on the host.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "host_cuda.h"

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

extern "C" bool launch(const long long* given, int count, unsigned x, unsigned y, unsigned threads, bool backwards);

template <class T> static cudaError_t cudaMalloc(T** place, size_t bytes) { return *place = (T*)malloc(bytes), cudaSuccess; }
static void cudaFree(void* place) { free(place); }
static cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) { return memcpy(to, from, bytes), cudaSuccess; }
static const char* cudaGetErrorString(cudaError_t) { return "failed"; }

// The slots that the arguments point to lie side by side.
#define cudaLaunchKernel(function, blocks, threads, arguments, ...) \
    (launch((long long*)(arguments)[0], arity(kernel), blocks, 1, threads, false) ? cudaSuccess : cudaErrorInvalidValue)
