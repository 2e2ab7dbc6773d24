"""Compiles LLVM IR for a processor, and loads it into this process."""

import ctypes
import itertools
import threading
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple

from daskmap.kernels.codegen.cache import cached


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def has_fma(self) -> bool:
        """Whether it multiplies and adds with one rounding. Those that do also convert float16."""
        return "+fma" in self.features.split(",") or not self.triple.startswith("x86")

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or not self.triple.startswith("x86") else 16


stand_in: ContextVar[Processor | None] = ContextVar("stand_in", default=None)
"""A processor to generate for in place of the host, which must be able to run its code."""

LLVM_BYTES = 85 << 20
"""By which a process grows when it compiles its first kernel."""
short_of_memory = threading.Event()
"""Set in a process with no room for LLVM. Where NumPy can do a kernel's work, it then does."""

_lock = threading.Lock()
_serial = itertools.count()


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def _host() -> Processor:
    llvm = _llvm()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def processor() -> Processor:
    return stand_in.get() or _host()


def is_affordable(gpu: bool = False) -> bool:
    return gpu or not short_of_memory.is_set()


def compiled(source: str, target: Processor) -> bytes:
    """An object file."""
    llvm = _llvm()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The IR is vectorised and unrolled as written.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@cache
def _engine() -> Any:
    return _llvm().create_lljit_compiler()


@lru_cache(maxsize=1024)
def load(source: str, target: Processor) -> Any:
    """The function named `kernel`. A call takes its slots as bytes, and releases the GIL."""
    with _lock:
        llvm = _llvm()
        code = cached(f"{llvm.llvm_version_info} {target}\n{source}", lambda: compiled(source, target))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("kernel")
        library = builder.link(_engine(), f"kernel{next(_serial)}")
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library["kernel"])
    function.library = library  # The code is unloaded when this is dropped.
    return function
