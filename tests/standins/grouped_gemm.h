// cuBLAS's grouped GEMM, for column-major matrices that are not transposed. It runs at once, and not on a stream.
#define GROUPED(name, T)                                                                                               \
    extern "C" int name(void*, int*, int*, int* m, int* n, int* k, T*, T** a, int* lda, T** b, int* ldb, T*, T** c,    \
                        int* ldc, int groups, int* sizes) {                                                            \
        for (int g = 0, p = 0; g < groups; ++g)                                                                        \
            for (int end = p + sizes[g]; p < end; ++p)                                                                 \
                for (int i = 0; i < m[g]; ++i)                                                                         \
                    for (int j = 0; j < n[g]; ++j) {                                                                   \
                        T total = 0;                                                                                   \
                        for (int l = 0; l < k[g]; ++l) total += a[p][i + l * lda[g]] * b[p][l + j * ldb[g]];           \
                        c[p][i + j * ldc[g]] = total;                                                                  \
                    }                                                                                                  \
        return 0;                                                                                                      \
    }
GROUPED(cublasSgemmGroupedBatched, float)
GROUPED(cublasDgemmGroupedBatched, double)
