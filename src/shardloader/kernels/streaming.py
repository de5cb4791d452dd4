"""Copy rows with non-temporal stores, which write memory without first reading it into the cache.

Plain loading should not wait for Numba, so this one function is written for its compiler, llvmlite.
"""

import ctypes
import logging
import platform
from collections.abc import Callable
from functools import cache
from typing import Any

from shardloader.schema import Array

# Copies `count` blocks of 64 bytes, at least one, to an address that is a multiple of 64.
_STREAM = """
define void @stream(ptr %to, ptr %from, i64 %count) {
start:
  br label %loop
loop:
  %n = phi i64 [0, %start], [%next, %loop]
  %source = getelementptr <8 x i64>, ptr %from, i64 %n
  %target = getelementptr <8 x i64>, ptr %to, i64 %n
  %block = load <8 x i64>, ptr %source, align 1
  store <8 x i64> %block, ptr %target, align 64, !nontemporal !{i32 1}
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %end
end:
  call void @llvm.x86.sse.sfence()
  ret void
}
declare void @llvm.x86.sse.sfence()
"""
_BLOCK = 64
_SHORTEST_ROW = 32 << 10  # Each costs a call and a fence.
_SMALLEST_BATCH = 4 << 20  # A ring of smaller ones stays in the cache, where the loop finds them.


def prepare(row_bytes: int, rows: int) -> None:
    """Compile `copy_rows`, if a batch of this size would use it."""
    if _is_large(row_bytes, rows):
        _compiles()


def pays(row_bytes: int, rows: int) -> bool:
    """Whether to use `copy_rows`."""
    return _is_large(row_bytes, rows) and _compiles()


def copy_rows(source: Array, starts: Array, width: int, out: Array) -> None:
    """From and to arrays of bytes: `width` of them from each start."""
    stream, _ = _compiled()
    into, values, to, at = out.data, source.data, out.ctypes.data, source.ctypes.data
    for done, start in zip(range(0, len(out), width), starts.tolist(), strict=True):
        head = -(to + done) % _BLOCK
        count, tail = divmod(width - head, _BLOCK)
        stream(to + done + head, at + start + head, count)
        if head or tail:
            into[done : done + head] = values[start : start + head]
            into[done + width - tail : done + width] = values[start + width - tail : start + width]


def _is_large(row_bytes: int, rows: int) -> bool:
    return row_bytes >= _SHORTEST_ROW and row_bytes * rows >= _SMALLEST_BATCH


@cache
def _compiles() -> bool:
    """Tries it, the first time."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    try:
        _compiled()
    except (ImportError, OSError, RuntimeError) as error:  # It is missing, forbidden or too old.
        logging.getLogger("shardloader").debug("Copying without llvmlite: %s", error)
        return False
    return True


@cache
def _compiled() -> tuple[Callable[[int, int, int], None], Any]:
    """The function, and the engine that keeps its code."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    features = binding.get_host_cpu_features().flatten()
    machine = target.create_target_machine(features=features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_STREAM), machine)
    engine.finalize_object()
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    return kind(engine.get_function_address("stream")), engine
