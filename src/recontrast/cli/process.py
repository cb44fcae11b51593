"""Process-wide allocator settings. The CLI applies them; the library does not."""

import ctypes
import platform
import sys
import threading

# From malloc.h
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MADV_POPULATE_WRITE = 23  # from mman.h; kernels before 5.14 return an error, which is ignored
_MIB = 2**20
_PREFAULT_CHUNK_BYTES = 16 * _MIB  # small chunks let shared libraries be mapped between the calls
_PREFAULT_MIB = {"synth": 560, "demo": 560, "validate": 560, "score": 240}  # the minimum heap size for one brain


def configure_process(command: str) -> None:
    """Make glibc retain freed memory, and prefault the heap that `command` needs in a background thread.

    By default glibc unmaps every large block, and the resulting page faults take a quarter of the synthesis time.
    """
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if any(limit != resource.RLIM_INFINITY for limit in limits):
        return  # retained memory would count against the limit
    libc = ctypes.CDLL(None)
    for parameter, value in ((_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, 2000 * _MIB)):
        libc.mallopt(parameter, value)
    libc.valloc.restype = ctypes.c_void_p
    prefault_bytes = _PREFAULT_MIB.get(command, 0) * _MIB
    if prefault_bytes and (start := libc.valloc(prefault_bytes)):
        libc.free(ctypes.c_void_p(start))

        def prefault_heap() -> None:  # modifies no data, so it is safe while the heap is in use
            for address in range(start, start + prefault_bytes, _PREFAULT_CHUNK_BYTES):
                libc.madvise(ctypes.c_void_p(address), _PREFAULT_CHUNK_BYTES, _MADV_POPULATE_WRITE)

        threading.Thread(target=prefault_heap, daemon=True).start()
