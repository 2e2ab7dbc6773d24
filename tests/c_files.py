"""C files around a stencil, whose parts a test can replace."""

LOOPS = "for (int t = 0; t < steps; t++) for (int i = 1; i < n - 1; i++) for (int j = 1; j < m - 1; j++)"
PLAIN = "A[(t+1)%2][i][j] = 0.25 * (A[t%2][i-1][j] + A[t%2][i][j+1]) + 0.5 * A[t%2][i+1][j-1];"


def file_with(body=PLAIN, loops=LOOPS, before="", parameters=""):
    """The loops are on line 7, and the body on line 8."""
    return f"""#include <math.h>
#include <stddef.h>
void sweep(int steps, const int *extents, double *buffers{parameters}) {{
    const int n = extents[0], m = extents[1];
    double (*A)[n][m] = (void *)buffers; {before}
#pragma scop
    {loops}
        {body}
#pragma endscop
}}
"""


def assigning(formula, **parts):
    return file_with(f"A[(t+1)%2][i][j] = {formula};", **parts)


WITH_COEFFICIENTS = file_with(
    "A[(t+1)%2][i][j] = r * (k[1][i][j+1] - k[0][i-1][j]) * A[t%2][i+1][j]"
    " + dy[i] * w[2] + (mask[j][i] ? changed : 0);",
    before="const int n_ = n; double (*k)[n][m] = k_; int (*mask)[n] = mask_; "
    "double r = alpha / 2, changed = 1; changed = 2;",
    parameters=", double alpha, void *k_, const double *dy, const double w[3], void *mask_",
)
