// Runs a CUDA kernel on the CPU. Each thread of a block is a coroutine, which yields at each barrier.
#include <ucontext.h>

#define __global__ static
#define __device__ static
#define __constant__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __shared__ static
#define __noinline__
#define always_inline noinline

struct __align__(8) float2 { float x, y; };
struct __align__(16) double2 { double x, y; };

static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, contexts[1024];
static char stacks[1024][1 << 16];
static bool is_done[1024];
static const long long* slots;

static void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }

template <class To, class From> static To bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}
#define __float_as_uint bits<unsigned, float>
#define __uint_as_float bits<float, unsigned>
#define __double_as_longlong bits<long long, double>
#define __longlong_as_double bits<double, long long>

// The headers would take longer to compile than most kernels do.
#define __ffsll __builtin_ffsll
#define memcpy __builtin_memcpy
#define ceil __builtin_ceil
#define ceilf __builtin_ceilf
#define cos __builtin_cos
#define cosf __builtin_cosf
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define floor __builtin_floor
#define floorf __builtin_floorf
#define fma __builtin_fma
#define fmaf __builtin_fmaf
#define fmod __builtin_fmod
#define fmodf __builtin_fmodf
#define pow __builtin_pow
#define powf __builtin_powf
#define rint __builtin_rint
#define rintf __builtin_rintf
#define sin __builtin_sin
#define sinf __builtin_sinf
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf
#define tan __builtin_tan
#define tanf __builtin_tanf
#define trunc __builtin_trunc
#define truncf __builtin_truncf

static float from_float16(unsigned short half) { return bits<_Float16>(half); }
static unsigned short to_float16(float number) { return bits<unsigned short>((_Float16)number); }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }

// Every thread of the block must come here, which is more than CUDA asks.
static unsigned __shfl_xor_sync(unsigned, unsigned word, int distance) {
    static unsigned words[1024];
    words[threadIdx.x] = word;
    __syncthreads();
    word = words[distance < 32 ? threadIdx.x ^ distance : threadIdx.x];
    __syncthreads();
    return word;
}

template <class... Parameters> struct Call {
    Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
};

template <class... Parameters> static void call(void (*kernel)(Parameters...)) {
    const long long* slot = slots;
    Call<Parameters...>{kernel, bits<Parameters>(*slot++)...};  // Braces evaluate from left to right.
}

template <class... Parameters> static int arity(void (*)(Parameters...)) { return sizeof...(Parameters); }

// Returns false if some threads of a block ended while others waited at a barrier.
static bool run_block(void (*thread)(), unsigned threads, bool backwards, bool has_barriers) {
    for (unsigned n = 0; n < threads && has_barriers; ++n) {
        getcontext(&contexts[n]);
        contexts[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
        contexts[n].uc_link = &scheduler;
        makecontext(&contexts[n], thread, 0);
        is_done[n] = false;
    }
    for (unsigned done = 0; done < threads;) {
        if (done) return false;
        for (unsigned n = 0; n < threads; ++n) {
            threadIdx.x = backwards ? threads - 1 - n : n;
            has_barriers ? (void)swapcontext(&scheduler, &contexts[threadIdx.x]) : thread();
            done += is_done[threadIdx.x];
        }
    }
    return true;
}

#define LAUNCHER(has_barriers)                                                                              \
    extern "C" bool launch(const long long* given, int count, unsigned x, unsigned y, unsigned threads,     \
                           bool backwards) {                                                                \
        auto thread = [] { call(kernel), is_done[threadIdx.x] = true; };                                    \
        slots = given, gridDim = {x, y};                                                                    \
        bool is_sound = count == arity(kernel);                                                             \
        for (unsigned n = 0; n < x * y && is_sound; ++n) {                                                  \
            unsigned block = backwards ? x * y - 1 - n : n;                                                 \
            blockIdx = {block % x, block / x};                                                              \
            is_sound = run_block(thread, threads, backwards, has_barriers);                                 \
        }                                                                                                   \
        return is_sound;                                                                                    \
    }
