"""Compile LLVM text for this processor, and register the machine code with XLA."""

import ctypes
import functools
import hashlib
import threading
from typing import Any

import jax

from pytreenet.kernels.llvm import runtime
from pytreenet.kernels.llvm.target import AVX2, Target, host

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
    with _lock:
        if symbol not in _registered:
            engine = _engine()
            _load(engine, text.replace("@handler(", f"@{symbol}("), target)
            address = ctypes.c_void_p(engine.get_function_address(symbol))
            jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(address), platform="cpu")
            _registered.add(symbol)
    return symbol


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def _new_machine(target: Target) -> Any:
    llvm = _llvm()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    if target.width == AVX2.width and host() != AVX2:
        cpu, features = "haswell", ""  # what a processor with AVX2 alone would be given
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
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(AVX2))
    _load(engine, runtime.TEXT, AVX2)
    return engine


def _load(engine: Any, text: str, target: Target) -> None:
    llvm, machine = _llvm(), _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        # A kernel is already unrolled and vectorised. It only needs its variables in registers.
        options = llvm.create_pipeline_tuning_options(speed_level=0)
        with (
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, builder)
        machine_code = machine.emit_object(module)
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
