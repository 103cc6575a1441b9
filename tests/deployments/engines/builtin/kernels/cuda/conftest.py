from dataclasses import replace

import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def _round_as_a_gpu_does(monkeypatch):
    """Triton's interpreter cuts float32 down to bfloat16, where a GPU rounds to the nearest."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def cast(self, source, kind):
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(np.array(source.data)).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):  # only quicker
            return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return original(self, source, kind)

    original = InterpreterBuilder.cast_impl
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _skip_the_interpreters_wasted_work(monkeypatch):
    """It is half of the interpreter's time, and changes no result."""
    from triton.runtime import interpreter

    # It computes checks for integer overflow, and then drops them unless it is debugging.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    # It patches the language again at every call from one kernel function to another.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function not in patched:
            patched[function] = patch(function)
        return patched[function]

    def launch_afresh(*arguments, **keywords):
        patched.clear()  # each launch ends by undoing its patches
        return launch(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
