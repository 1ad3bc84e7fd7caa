"""A program that allocates memory on the one visible GPU, and copies data to it and back.

nvidia-smi can work on a host where CUDA does not, so only a real allocation shows that a GPU is usable.
"""

import ctypes
import os
import sys
from importlib import import_module

_BYTES = 1 << 20


def by_libcuda() -> bool:
    """Do the round trip through libcuda alone, for a host with no bundle."""
    library = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        if code := library[function](*arguments):
            name = ctypes.c_char_p()
            library.cuGetErrorName(code, ctypes.byref(name))
            sys.exit(f"{function} returned {code} ({(name.value or b'').decode()})")

    device, context, memory = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    sent, back, length = os.urandom(_BYTES), ctypes.create_string_buffer(_BYTES), ctypes.c_size_t(_BYTES)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), length)
    call("cuMemcpyHtoD_v2", memory, sent, length)
    call("cuMemcpyDtoH_v2", back, memory, length)
    return back.raw == sent


def by_torch() -> bool:
    """Use a bundle's torch, and run one of its kernels between the copies."""
    sent = import_module("torch").arange(_BYTES)
    return bool((sent.cuda() + 1).cpu().equal(sent + 1))


if __name__ == "__main__":
    sys.tracebacklimit = 0  # `doctor` shows what this prints, and the error alone says it all.
    if not {"libcuda": by_libcuda, "torch": by_torch}[sys.argv[1]]():
        sys.exit("the data came back changed")
