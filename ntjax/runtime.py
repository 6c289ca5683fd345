"""Process-wide settings that ntjax's entry points make before they compute."""

import ctypes
import functools
import importlib.util
import platform

import jax

from ntjax.storage import cache_dir

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Else XLA's CPU scratch space is mapped and faulted in afresh at every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_ARENA_MAX, 1)  # Only the main heap keeps blocks over 64 MiB. This binds new threads alone.
        libc.mallopt(_M_TOP_PAD, 2**26)  # The size of a thread's heap, which is then never unmapped.
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def prepare() -> None:
    """Turn on the persistent compilation cache, unless the user has chosen a place for it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if importlib.util.find_spec("jax_plugins") is None:  # No accelerator. Asking JAX would start its threads.
        keep_freed_memory()
