template <class T, int N> struct __align__(sizeof(T) * N) Pack { T at[N]; };

// Dividing by a multiplication and a shift (Granlund and Montgomery, 1994). The number is below 2^31.
struct __align__(8) Divisor { unsigned factor, shift; };
__device__ inline unsigned quotient(unsigned number, Divisor by) {
    return (__umulhi(number, by.factor) + number) >> by.shift;
}

// The value of the thread in this warp whose number differs in the bits of `distance`.
template <class T> __device__ inline T from_peer(T value, int distance) {
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
    for (unsigned& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&value, words, sizeof value);
    return value;
}

extern "C" __global__ void __launch_bounds__(256) kernel(
    char* array0, char* array1, long long extent0, Divisor divisor0, long long stride0_0, long long stride0_1,
    long long extent1, Divisor divisor1, long long stride1_0, long long stride1_1
) {
    unsigned rows = extent0;
    unsigned columns = extent1;
    unsigned lane = threadIdx.x / 1 % 8;
    for (unsigned first_row = blockIdx.x * 32; first_row < rows; first_row += gridDim.x * 32) {
        // Teams past the last row repeat it, so as to reach each barrier, and store nothing.
        bool is_active = first_row + threadIdx.x / 8 < rows;
        unsigned row = is_active ? first_row + threadIdx.x / 8 : rows - 1;
        unsigned i0 = row;
        char* start0 = array0 + i0 * stride0_0;
        char* start1 = array1 + i0 * stride0_1;
        float v0[] = {0.0f};
        for (unsigned first = blockIdx.y * 16 + lane; first < columns; first += gridDim.y * 16) {
            Pack<float, 4> in0[2];
            bool is_inside[2];
            #pragma unroll
            for (int p = 0; p < 2; ++p) {
                is_inside[p] = first + p * 8 < columns;
                unsigned column = is_inside[p] ? first + p * 8 : first;
                unsigned i1 = column;
                in0[p] = *(Pack<float, 4>*)(start0 + i1 * 16ll);
            }
            #pragma unroll
            for (int p = 0; p < 2; ++p) {
                #pragma unroll
                for (int e = 0; e < 4; ++e) {
                    float v1 = in0[p].at[e];
                    float v2 = v1 * v1;
                    float v3 = v0[0] + v2;
                    v0[0] = is_inside[p] ? v3 : v0[0];
                }
            }
        }
        #pragma unroll
        for (int w = 0; w < 1; ++w) {
            #pragma unroll
            for (int distance = 1; distance < 8; distance *= 2) {
                float v4 = from_peer(v0[w], distance);
                float v5 = v0[w] + v4;
                v0[w] = v5;
            }
        }
        for (unsigned first = blockIdx.y * 16 + lane; first < columns; first += gridDim.y * 16) {
            Pack<float, 4> in0[2];
            char* at1[2];
            bool is_inside[2];
            #pragma unroll
            for (int p = 0; p < 2; ++p) {
                is_inside[p] = first + p * 8 < columns;
                unsigned column = is_inside[p] ? first + p * 8 : first;
                unsigned i1 = column;
                in0[p] = *(Pack<float, 4>*)(start0 + i1 * 16ll);
                at1[p] = start1 + i1 * 16ll;
            }
            #pragma unroll
            for (int p = 0; p < 2; ++p) {
                Pack<float, 4> out1;
                #pragma unroll
                for (int e = 0; e < 4; ++e) {
                    float v6 = in0[p].at[e];
                    float v7 = v6 / v0[0];
                    out1.at[e] = v7;
                }
                if (is_active && is_inside[p]) *(Pack<float, 4>*)at1[p] = out1;
            }
        }
        __syncthreads();  // A row's one result may replace an operand that the team has read.
    }
}
