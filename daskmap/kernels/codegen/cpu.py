"""Compiles LLVM IR for a processor, and loads it into this process."""

import ctypes
import itertools
import threading
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple

from daskmap.kernels.codegen.cache import read_or_compile


class Processor(NamedTuple):
    """A CPU to generate code for, as LLVM describes it."""

    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """The size of its widest vector register."""
        features = self.features.split(",")
        if "+avx512f" in features:
            return 64
        return 32 if "+avx" in features else 16

    @property
    def has_fma(self) -> bool:
        """Whether it multiplies and adds with one rounding. Processors that do can also convert float16."""
        return "+fma" in self.features.split(",") or not self.triple.startswith("x86")

    @property
    def registers(self) -> int:
        """The number of its vector registers."""
        return 32 if self.vector_bytes == 64 or not self.triple.startswith("x86") else 16


stand_in: ContextVar[Processor | None] = ContextVar("stand_in", default=None)
"""A processor to generate for in place of the host, which must be able to run its code."""

LLVM_BYTES = 85 << 20
"""A process grows by this much when it compiles its first kernel."""
short_of_memory = threading.Event()
"""It is set in a process with too little memory to load LLVM. NumPy then does a kernel's work wherever it can."""

_lock = threading.Lock()
_library_numbers = itertools.count()


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def _host() -> Processor:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def processor() -> Processor:
    """Return the processor to generate for: the host, unless `stand_in` is set."""
    return stand_in.get() or _host()


def can_generate(gpu: bool = False) -> bool:
    """Return whether this process has the memory to generate a kernel. Only a CPU's kernels need LLVM."""
    return gpu or not short_of_memory.is_set()


def compile_ir(source: str, target: Processor) -> bytes:
    """Compile LLVM IR into an object file."""
    llvm = _llvm()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The IR is vectorised and unrolled as written.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@cache
def _engine() -> Any:
    return _llvm().create_lljit_compiler()


@lru_cache(maxsize=1024)
def load(source: str, target: Processor) -> Any:
    """Compile and link LLVM IR, and return its function `kernel`. That takes its slots as bytes, and frees the GIL.

    Other kernels can call it at its `address`, for as long as it is kept.
    """
    with _lock:
        llvm = _llvm()
        key = f"{llvm.llvm_version_info} {target}\n{source}"
        code = read_or_compile(key, lambda: compile_ir(source, target))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("kernel")
        library = builder.link(_engine(), f"kernel{next(_library_numbers)}")
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library["kernel"])
    function.library = library  # The code is unloaded when this is dropped.
    function.address = ctypes.cast(function, ctypes.c_void_p).value
    return function
