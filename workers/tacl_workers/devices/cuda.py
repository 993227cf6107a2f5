"""Which GPUs the numbers in CUDA_VISIBLE_DEVICES mean. CUDA counts from the fastest GPU, and NVML by slot."""

import ctypes
import subprocess
import sys
from uuid import UUID

from tacl.errors import TaclError


def visible_uuids() -> tuple[str, ...]:
    """CUDA is asked in a process of its own, so that the worker never has it loaded."""
    asked = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
    if asked.returncode:
        raise TaclError(
            "CUDA_VISIBLE_DEVICES has numbers, this machine has several kinds of GPU, and CUDA does not say which it "
            "means by them; write UUIDs there, or set CUDA_DEVICE_ORDER=PCI_BUS_ID to count as nvidia-smi does"
        )
    return tuple(asked.stdout.split())


def _print_uuids() -> None:
    driver, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for number in range(count.value):
        uuid = ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceGetUuid(uuid, device):
            sys.exit(1)
        print(f"GPU-{UUID(bytes=uuid.raw)}")


if __name__ == "__main__":
    _print_uuids()
