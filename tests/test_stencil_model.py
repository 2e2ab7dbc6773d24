"""The configurations that the GPU's model picks for the paper's stencils."""

import numpy as np
import pytest
from standins.host_cuda import check_with_nvrtc

import daskmap as dm
from benchmarks.stencils_in_c import BENCHMARKS
from daskmap.kernels.codegen.cuda import OPTIONS
from daskmap.kernels.stencil import cuda, model
from daskmap.kernels.stencil.domain import Boundary
from daskmap.kernels.stencil.pipeline import pipeline_of


def picked(name, dtype):
    form = dm.Stencil.from_c(BENCHMARKS[name].source)._form
    shape = (16384,) * 2 if BENCHMARKS[name].rank == 2 else (512,) * 3
    domain = form.make_domain(shape, np.dtype(dtype), [Boundary.FIXED] * len(shape), 0.0, [])
    return domain, model.rank_configurations(domain, shape, 1000, model.Gpu())


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS)
def test_what_the_model_picks_for_an_h100_compiles_without_spills(name):
    benchmark = BENCHMARKS[name]
    is_vast = len(benchmark.offsets) >= 300  # Those two take NVRTC 15 s in float64.
    for dtype in ["float32"] if is_vast else ["float32", "float64"]:
        domain, (best, *_) = picked(name, dtype)
        check_with_nvrtc(cuda.source(domain, 0, best), OPTIONS)
    # Both forms keep a few registers for each plane, however many cells the stencil has.
    assert pipeline_of(domain.update).form == ("associative" if benchmark.is_box else "star")
    planes = (3 if benchmark.is_box else 2) * benchmark.radius
    assert pipeline_of(domain.update).words <= planes * domain.update.dtype.itemsize / 4


def test_the_model_prefers_high_degrees_for_cheap_stencils_and_prunes_what_does_not_fit():
    best = {name: picked(name, "float32")[1] for name in ("j2d5pt", "star3d1r", "box3d2r")}
    assert best["j2d5pt"][0].degree > best["star3d1r"][0].degree > best["box3d2r"][0].degree == 1
    assert max(each.degree for each in best["j2d5pt"]) == 16
    assert max(each.degree for each in best["j2d5pt"] if each.block == (1024,)) < 10
    with pytest.raises(dm.LimitExceeded, match="Take a lower degree"):
        domain = picked("star3d4r", "float32")[0]
        model.rank_configurations(domain, domain.shape, 100, model.Gpu(), degree=4)
