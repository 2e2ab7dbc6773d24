extern "C" __global__ void __launch_bounds__(256) kernel(
    char* array0, char* array1, long long extent0, long long stride0_0, long long stride0_1, long long extent1,
    long long stride1_0, long long stride1_1
) {
    unsigned rows = extent0;
    unsigned columns = extent1;
    unsigned lane = threadIdx.x % 32;
    for (unsigned first = blockIdx.x * 8; first < rows; first += gridDim.x * 8) {
        // Teams past the last row repeat it, so as to reach each barrier, and store nothing.
        bool is_active = first + threadIdx.x / 32 < rows;
        unsigned row = is_active ? first + threadIdx.x / 32 : rows - 1;
        unsigned i0 = row;
        char* start0 = array0 + i0 * stride0_0;
        char* start1 = array1 + i0 * stride0_1;
        float v0 = 0.0f;
        for (unsigned column = blockIdx.y * 32 + lane; column < columns; column += gridDim.y * 32) {
            unsigned i1 = column;
            char* at0 = start0 + i1 * stride1_0;
            char* at1 = start1 + i1 * stride1_1;
            float v1 = *(float*)(at0);
            float v2 = v1 * v1;
            float v3 = v0 + v2;
            v0 = v3;
        }
        __shared__ float v0_of[256];
        v0_of[threadIdx.x] = v0;
        for (unsigned half = 16; half; half /= 2) {
            __syncthreads();
            if (lane < half) {
                float v4 = v0_of[threadIdx.x] + v0_of[threadIdx.x + half];
                v0_of[threadIdx.x] = v4;
            }
        }
        __syncthreads();
        v0 = v0_of[threadIdx.x - lane];
        __syncthreads();
        for (unsigned column = blockIdx.y * 32 + lane; column < columns; column += gridDim.y * 32) {
            unsigned i1 = column;
            char* at0 = start0 + i1 * stride1_0;
            char* at1 = start1 + i1 * stride1_1;
            float v5 = *(float*)(at0);
            float v6 = v5 / v0;
            if (is_active) *(float*)(at1) = v6;
        }
        __syncthreads();  // A row's one result may replace an operand that the team has read.
    }
}
