"""Reading C: files as people write them, against gcc, and C that is no stencil."""

import ctypes

import numpy as np
import pytest
from c_files import LOOPS, PLAIN, WITH_COEFFICIENTS, assigning, file_with
from stencil_answers import assert_close, by_gcc, by_numpy, pointer
from stencil_cases import grid

import daskmap as dm
from daskmap.prepared import StencilSweep


def check(source, x=None, steps=3, **keywords):
    x = grid((9, 12)) if x is None else x
    assert_close(dm.stencil(dm.Stencil.from_c(source), x, steps, **keywords).compute(), by_gcc(source, x, steps))


@pytest.mark.parametrize(
    "formula",
    [
        "U(0,1) * (1/4) + U(1,0) * (-7/2) + (-7%3) * U(0,0) + 1/4.0",
        "0.1f * U(0,1) + .1 * U(1,0) + 1.e-1L + 0x1.8p-2f + 010 * 0x10UL + 1e+1f/3",
        "U(0,1) - -U(1,0) - (U(0,0) - U(-1,0)) + +U(1,1)",
        "sqrt(fabs(U(0,1) - U(1,0))) + exp(-U(0,0)) / log(2 + U(1,1)) + tanh(U(-1,-1))",
        "pow(U(0,1), 2) + fmax(U(1,0), 0.5) - fmin(U(0,0), U(0,-1)) + sin(M_PI / 7) * sqrtf(2)",
        "U(0,0) > 0.5 && !(U(0,1) <= 0.25) || U(1,0) == 0 ? U(0,1) : 1 - U(-1,0)",
        "((U(0,1) > 0.5) + (U(1,0) > 0.5)) / 2.0 + (double)1 / 3 + (int)2.9 + (1 ? 1 : 2.0) / 2",
        "(U(0,1) + U(1,0)) / 3 * 0.7 - 2 * (0.3 * U(0,0) - 0.2 * U(1,1)) / 5",
    ],
)
def test_formulas_follow_cs_rules(formula):
    check("#define U(a, b) A[t % 2][i + (a)][j + (b)]\n" + file_with(f"A[(t+1)%2][i][j] = {formula};"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "constant",
    [
        "1u - 2", "-1 < 1u", "-1L < 1u", "-1 < 1ul", "-1u / 2", "-7 % 3u", "~0u >> 1", "-0x80000000", "-2147483648",
        "0xFFFFFFFF + 1", "4294967295 + 1", "0xFFFFFFFFFFFFFFFF", "1ul - 2", "1u << 31 << 1", "-8 >> 1u", "2u && 4",
        "(unsigned)-1", "(int)4294967295u", "(size_t)-1 > 0", "one - 2", "narrow - 2", "(1u - 2) * 0.5f", "(1u<2u) - 2",
        "-1 == 4294967295u", "1 ? -1 : 1u", "A[t%2][i + (one - 2)][j - 1u]", "A[t%2][i][j] > 0.5 ? -1 : 1u",
    ],
)  # fmt: skip
def test_integer_constants_have_cs_types(constant):
    declarations = "const unsigned one = 1; const unsigned short narrow = 1;"
    check("#include <stddef.h>\n" + assigning(f"A[t%2][i][j] + ({constant})", before=declarations), steps=1)


@pytest.mark.parametrize(
    "parts",
    [
        {"loops": "for(t=0;steps>t;t=t+1){for(i=1;i<=n-2;++i){for(j=m-2;j>0;j-=1)",
         "before": "int t,i,j;", "body": PLAIN + "}}"},
        {"loops": "for (size_t t = 0; t != steps; t += 1) for (long j = 1; j + 1 < m; j++) "
                  "for (unsigned i = n - 2; i >= 1; i--)"},
        {"loops": "for (int t = 0; t < steps; t++) for (int i = 3; i < n - 2; i++) for (int j = r; j < last; j++)",
         "before": "enum {q, r}; const int last = m - r;"},
        {"loops": "for (int t = 1; t <= steps; t++) for (int i = 1; i < n; i++) for (int j = 0; j < m; j++)",
         "body": "A[t & 1][i][j] = A[(t - 1) & 1][i - 1][j] / 2;"},
        {"loops": "for (int t = 0; t < steps; t++) for (int i = 0; i < n - 2; i++) for (int j = 0; j < m - 2; j++)",
         "body": "A[1 - t % 2][i + 1][1 + j] = A[t % 2][i][j + 2];"},
        {"body": "{ const int old = t % 2, new = !old; double c = A[old][i][j], d = c - A[old][i][j + 1]; "
                 "A[new][i][j] = c + d * d; }"},
        {"body": "A[(t+1)%2][i][j] = w[0][1] * A[t%2][i][j+1] + r * w[1][0];",
         "before": "static float w[2][2] = {{1, 0.1}, {3, 4}}; double dx = 3, r = 1 / (dx * dx);"},
    ],
)  # fmt: skip
def test_loops_and_names_may_be_written_in_any_way(parts):
    check(file_with(**parts))


MESSY = """\ufeff// Wärmeleitung: for (;;) /* #pragma scop */
#include <stdio.h>
#include <stdbool.h>
#include "sub dir/weights.h"
#define f(x) (x)
#define L 10
#define e 2
#define NEGATIVE -1
#if defined(WRONG) || SCALE < 2
#  error never
#elif 0
#pragma scop
#endif
struct timer { double A; int steps; };
static FILE *log_file __attribute__((unused));
static const char *note = "} #pragma scop {";
static inline double other(double *A) { float gain = 9; return gain * *A; }
typedef double real;
static const real gain = WEIGHT;

void sweep(int steps, const int extents[static 2],
           real *__restrict__ buffers)
{
\tconst size_t rows = extents[0], columns = extents[1];
\treal (*const grid)[rows][columns] __attribute__((aligned(8))) = (void *)buffers;
\tbool is_quiet = true;
\tif (!is_quiet) { int gain = 0; printf("%d", gain); } else {
  #  pragma   scop   // here
\tfor (int time=0;time<steps;++time)
#pragma omp parallel for
\t\tfor (size_t y = 1; y < rows - 1; y++)   /* rows,
\t\t  then columns */
\t\t\tfor (size_t x = 1; x < columns - 1; x++) {
\t\t\t\tgrid[(time + 1) % 2] [y] [x] = gain * grid[time%2][y-NEGATIVE][x] \\
\t\t\t\t\t+ f(1e-1f) * 1.0L * SCALE * (real)grid[time%2][y][x-1];
\t\t\t}
#pragma endscop
\t}
}
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_whole_file_with_headers_macros_comments_and_other_code(tmp_path, line_end):
    (tmp_path / "sub dir").mkdir()
    (tmp_path / "sub dir" / "weights.h").write_text('#pragma once\n#include "weights.h"\n#define WEIGHT 0.3 /* µ */\n')
    (path := tmp_path / "heat.c").write_bytes(MESSY.replace("\n", line_end).encode())
    x = grid((9, 12))
    expected = by_gcc(f'#define SCALE 3\n#include "{path}"\n', x, 3)
    for source, include in [(path, ()), (str(path), ()), (path.read_bytes().decode(), [tmp_path])]:
        stencil = dm.Stencil.from_c(source, define={"SCALE": 3}, include=include)
        assert_close(dm.stencil(stencil, x, 3).compute(), expected)


def test_arrays_and_numbers_that_the_source_leaves_open_are_coefficients(tiling):
    x, k, dy, w, mask = grid((9, 12)), grid((2, 9, 12)), grid((9,)), grid((3,)), (grid((12, 9)) > 0.5).astype(np.intc)
    expected = by_gcc(WITH_COEFFICIENTS, x, 3, ctypes.c_double(0.3), *map(pointer, (k, dy, w, mask)))
    stencil, given = dm.Stencil.from_c(WITH_COEFFICIENTS), (0.3, k, dy, w, mask, 2)
    assert stencil.coefficients == ("alpha", "k", "dy", "w", "mask", "changed")
    tiling.check(dm.stencil(stencil, x, 3, coefficients=given), expected)
    named = dict(zip(stencil.coefficients, given, strict=True))
    assert_close(StencilSweep(stencil, x, 3, coefficients=named)(x), expected)
    for wrong, words in [
        ({}, "takes the coefficients"),
        (named | {"dy": x[0]}, r"dy\[i\] does not"),
        (named | {"w": w[:2]}, "w"),
    ]:
        with pytest.raises(ValueError, match=words):
            dm.stencil(stencil, x, 3, coefficients=wrong)


def test_an_initialiser_sees_the_names_of_its_own_place():
    check(
        "const double h = 3, i = 2;\nconst double r = i / h;\n"
        + assigning("r * A[t%2][i][j+1] + h", before="const float h = 5;")
    )


def test_names_in_other_functions_change_nothing():
    other = "void other(int n, float *a) { float w = 1; for (int r = 0; r < n; r++) a[r] = w++; }\n"
    loops = LOOPS.replace("m - 1", "m - r")
    check(other + assigning("w * A[t%2][i][j+1]", loops=loops, before="int r = 3; float w = 0.5;"))


def test_pasted_suffixes_bools_and_the_standards_macros():
    head = "#include <stdbool.h>\n#include <float.h>\n#if __STDC_VERSION__ >= 199901L\n#define F(x) x##f\n#endif\n"
    formula = "F(0.5) * A[t&1][i][j+1] + F(2.) * on + F(1e-1) * (bool)0.5 + 1e9 * DBL_EPSILON * d"
    check(head + file_with(f"A[~t&1][i][j] = {formula};", before="bool on = 2 * true; double_t d = 3;"))


def test_a_value_from_before_a_change_is_a_coefficient_of_its_own():
    source = assigning("a * p", parameters=", double p", before="double a = p / 8; p = 0.5;")
    assert dm.Stencil.from_c(source).coefficients == ("a", "p")


@pytest.mark.parametrize(
    "change", ["((w[0]) = (2));", "((w)[1]) *= 2;", "w[0] = 2;", "fill(w);", "scanf(f, &w[1]);", "w[1]++;"]
)
def test_a_table_that_may_have_changed_is_a_coefficient(change):
    assert dm.Stencil.from_c(assigning("w[0]", before=f"float w[2] = {{1, 2}}; {change}")).coefficients == ("w",)


@pytest.mark.parametrize(
    ("local", "hides"),
    [
        ("__typeof__(*buffers) w = 0.5;", True),
        ("double q = made<1>(), w = 0.5;", True),
        ('register double w asm("xmm3") = 0.5;', True),
        ("std::decay_t<decltype(*buffers)> w(0.5);", True),
        ("const units::Scalar<8> &w = *buffers;", True),
        ("if (n) buffers[0] = 1; else buffers[0] = w;", False),
        ("double q = made<1>(w) * w;", False),
        *((f"buffers[0] {assignment} w;", False) for assignment in ("=", "+=", "*=", "/= 2 *")),
        *((use, False) for use in ("std::cout << n * w;", "(void) w;", "p->w = 1;", "p.w = 1;", "n > w ? f() : g();")),
    ],
)
def test_a_constant_that_an_unparsed_local_may_hide_is_a_coefficient(local, hides):
    source = "const double w = 0.25;\n" + assigning("w", before=local)
    assert dm.Stencil.from_c(source).coefficients == ("w",) * hides


def test_reading_a_constant_before_the_loops_leaves_it_fit_for_a_subscript():
    loops = "for (t=0; t<9; t++) for (i=R; i<100-R; i++) a[(t+1)%2][i] = a[t%2][i-R]/4;"
    body = f"int t, i, total = 0; total += R;\n#pragma scop\n{loops}\n#pragma endscop\n"
    stencil, x = dm.Stencil.from_c(f"const int R = 2; void f(double a[2][100]) {{ {body} }}"), grid((40,))
    assert_close(dm.stencil(stencil, x, 3, "periodic").compute(), by_numpy(lambda u: u[-2] / 4, x, 3, "periodic"))


def test_a_line_and_the_grids_own_dtype():
    loops = "for (t=0; t<9; t++) for (i=1; i<99; i++) a[(t+1)%2][i] = a[t%2][i-1]/3;"
    source = f"float a[2][100];\n#pragma scop\n{loops}\n#pragma endscop"
    stencil, x = dm.Stencil.from_c(source), grid((40,))
    assert (stencil.ndim, stencil.dtype) == (1, np.float32)
    assert_close(dm.stencil(stencil, x, 4, "periodic").compute(), by_numpy(lambda u: u[-1] / 3, x, 4, "periodic"))


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("", 1, "no #pragma scop"),
        (file_with().replace("#pragma endscop", ""), 6, "no #pragma endscop"),
        (file_with() * 2, 16, "second #pragma scop"),
        (file_with(PLAIN + "\n" + PLAIN), 9, "second statement"),
        (file_with("A[(t+1)%2][i][j] += 1;"), 8, "one assignment with ="),
        (file_with("if (i) A[(t+1)%2][i][j] = 1;"), 8, "one assignment"),
        (file_with("A[0][i][j] = A[0][i][j-1];"), 8, "the buffer that this step writes"),
        (file_with("A[(t+1)%3][i][j] = A[(t+2)%3][i][j-1];"), 8, "that the step before wrote"),
        (file_with("A[(t+1)%2][i][i] = 1;"), 8, "one for each loop over space"),
        (file_with("A[i][j] = 1;"), 8, "a subscript for its buffer"),
        (assigning("A[t%2][2*i][j]"), 8, r"2 \* i is not a loop index plus a constant"),
        (assigning("A[t%2][(i+1)%n][j]"), 8, "not a loop index plus a constant"),
        (assigning("A[t%2][j][i]"), 8, "in the order"),
        (assigning("A[t%2][i+2][j]"), 7, "reads outside the array"),
        (assigning("1 +\n 2 +\n i * 0.5"), 10, "loop index i"),
        (assigning("s", before="double s = 1;", loops=LOOPS.replace("t++", "t++, s++")), 7, "step t by 1"),
        (assigning("cos(A[t%2][i][j])"), 8, "calls cos"),
        (assigning("(int)A[t%2][i][j]"), 8, "conversion to an integer"),
        (assigning("1.0 / (n / 2)", before="int k;").replace("n / 2", "k / 2"), 8, "/ on integers"),
        (assigning("1 / 0"), 8, "by zero"),
        (assigning("*buffers"), 8, "not supported"),
        (assigning("B[0][i][j]", before="double (*B)[n][m] = A;"), 8, "lies apart from A"),
        ('#include "lost.h"\n' + assigning("ALPHA"), 9, "ALPHA is not declared.*lost.h"),
        (file_with().replace("double (*A)", "real (*A)"), 8, "A is not declared with a type"),
        (file_with().replace("double (*A)", "int (*A)"), 8, "float or double"),
        (assigning("1 +\n * / 2"), 9, "not valid C"),
        (assigning("(1\n"), 9, "not valid C"),
        (assigning("1 @ 2"), 8, "not valid C"),
        (file_with(loops=LOOPS.replace("j++", "j += 2")), 7, "step j by 1"),
        (file_with(loops=LOOPS.replace("j < m - 1", "j < i")), 7, "depend on a loop index"),
        (file_with(loops=LOOPS.replace("j < m - 1", "j > m")), 7, "does not bound j"),
        (file_with(loops=LOOPS.replace("j = 1", "j = m / 2")), 7, "start at a constant"),
        (file_with(loops=LOOPS.replace("j = 1", "j = 100")), 7, "too many for a border"),
        *((file_with(loops=LOOPS.replace("m - 1", to)), 7, "declared as m") for to in ("m / 2", "9", "n - 1")),
        (file_with("{ double a = n; { double n = 1; " + PLAIN + " } }"), 8, "hides a name"),
        (file_with(loops="while (1)"), 7, "one assignment"),
        (file_with(loops=LOOPS + "for (int k = 0; k < n; k++) for (int l = 0; l < n; l++)"), 8, "1 to 3 over space"),
        ("\n#error Set N first\n", 2, "Set N first"),
        ("\n\n#if\n", 3, "malformed"),
        ("#ifdef X\n", 1, "Unterminated"),
    ],
)  # fmt: skip
def test_c_that_is_no_stencil_is_refused_with_its_line_and_the_reason(source, line, words):
    with pytest.raises(dm.FormatError, match=f"(?s)^line {line}: .*{words}"):
        dm.Stencil.from_c(source)


def test_sources_past_the_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("daskmap.frontend.c_source._MAX_TOKENS", 20_000)
    doubling = "".join(f"#define M{n + 1} M{n} + M{n}\n" for n in range(60)) + "M60\n"
    for source, words in [
        (" " * 2**20 + "\n", "bytes"),
        (doubling, "tokens"),
        (assigning("(" * 999 + "1" + ")" * 999), "deeply"),
    ]:
        with pytest.raises(dm.LimitExceeded, match=words):
            dm.Stencil.from_c(source)
    (path := tmp_path / "self.c").write_text('#include "self.c"\n')
    with pytest.raises(dm.FormatError, match=r"self\.c, line 1: includes are nested"):
        dm.Stencil.from_c(path)
