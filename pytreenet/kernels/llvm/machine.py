"""Compile LLVM text for this processor, and register the machine code with XLA."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax

from pytreenet.kernels.llvm import runtime
from pytreenet.kernels.llvm.target import AVX2, Target, host

# One kernel is compiled at a time. This lock guards `_registered` and every object of LLVM's.
_lock = threading.Lock()
_registered: set[str] = set()


def register(name: str, text: str, target: Target) -> str:
    """Make the `@handler` of a module callable by XLA, and give the name to call it by.

    That name holds a hash of the code. So a program from JAX's persistent cache finds the kernel
    that it was compiled with, and equal kernels are compiled once. XLA cannot forget a handler, so
    its machine code stays for the life of the process. Nothing else of the module is kept.
    """
    digest = hashlib.sha256(text.encode()).hexdigest()[:24]
    symbol = f"pytreenet_{name}_{digest}"
    if symbol not in _registered:
        _run_to_its_end(lambda: _compile_and_register(symbol, text, target))
    return symbol


def _run_to_its_end(work: Callable[[], None]) -> None:
    """Do the work where Ctrl-C cannot cut it short. Ctrl-C still ends the wait for it.

    An interrupt between two calls to LLVM could leave llvmlite's lock held for ever, or a kernel
    half registered. Python raises interrupts only in the main thread, so a new thread is used.
    """
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    try:
        threading.Thread(target=run, name="pytreenet compiler", daemon=False).start()
    except RuntimeError:  # Python is shutting down, or the system has no thread to spare.
        run()
    done.result()


def _compile_and_register(symbol: str, text: str, target: Target) -> None:
    with _lock:
        if symbol in _registered:  # Another thread came first.
            return
        engine = _engine()
        _load(engine, text.replace("@handler(", f"@{symbol}("), target)
        address = ctypes.c_void_p(engine.get_function_address(symbol))
        jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(address), platform="cpu")
        _registered.add(symbol)


@functools.cache
def _llvm() -> Any:
    """llvmlite is large, so it is imported only for the first kernel."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _new_machine(target: Target) -> Any:
    """LLVM's code generator for a target."""
    llvm = _llvm()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    if target.width == AVX2.width and host() != AVX2:
        cpu, features = "haswell", ""  # A processor with AVX2 alone would get this code.
    # Checked code is several times longer, and is run once.
    level = 0 if target.checked else 2
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=cpu, features=features, opt=level, jit=True
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    """What holds the machine code of every kernel, and the runtime that they call."""
    llvm = _llvm()
    # An engine takes its machine for itself, so it cannot use a cached machine.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(AVX2))
    # XLA keeps the addresses of this code, so the engine must outlive even a reload of this module.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    _load(engine, runtime.TEXT, AVX2)
    return engine


@functools.cache
def _passes() -> Any:
    """A kernel is already unrolled and vectorised. It only needs its variables in registers.

    llvmlite never frees a pass manager, so all kernels share the same manager.
    """
    passes = _llvm().create_new_module_pass_manager()
    passes.add_sroa_pass()
    return passes


def _load(engine: Any, text: str, target: Target) -> None:
    """Compile a module, and add its machine code to the engine."""
    llvm, machine = _llvm(), _machine(target)
    # A context keeps every constant that it has seen, so each module gets its own.
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
        llvm.create_pipeline_tuning_options(speed_level=0) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        module.verify()
        _passes().run(module, builder)
        machine_code = machine.emit_object(module)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
