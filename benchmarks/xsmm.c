/* Calls libxsmm's batch-reduce GEMM, and daskmap's, from the same kind of loop. */
#include <libxsmm.h>

typedef void (*theirs)(const void*, const void*, void*, const unsigned long long*);
typedef void (*ours)(const void* slots);

/* C += sum of A[i] B[i], for square matrices a stride apart. An unroll of 0 leaves that to libxsmm. */
void* dispatch(int size, int itemsize, int unroll) {
    int stride = size * size * itemsize;
    return itemsize == 4
        ? (void*)libxsmm_smmdispatch_reducebatch_strd_unroll(size, size, size, stride, stride, unroll, 0, 0, 0, 0, 0, 0, 0)
        : (void*)libxsmm_dmmdispatch_reducebatch_strd_unroll(size, size, size, stride, stride, unroll, 0, 0, 0, 0, 0, 0, 0);
}

/* libxsmm is column-major, so the operands change places. */
void repeat_theirs(theirs kernel, const void* a, const void* b, void* c, unsigned long long count, long times) {
    while (times--) kernel(b, a, c, &count);
}

void repeat_ours(ours kernel, const void* slots, long times) {
    while (times--) kernel(slots);
}
