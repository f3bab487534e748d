"""The CUDA driver and NVML through ctypes, so that the host needs no other package."""

from __future__ import annotations

import ctypes
import os
import uuid
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any


class CallFailed(Exception):
    """A library call returned an error code."""


class Library:
    def __init__(self, soname: str) -> None:
        self.raw = ctypes.CDLL(soname)

    def call(self, name: str, *args: Any) -> None:
        """A plain int goes as a C int, so wrap every size and pointer."""
        if code := getattr(self.raw, name)(*args):
            raise CallFailed(f"{name} returned {code}")

    def get(self, kind: Any, name: str, *args: Any) -> Any:
        """Calls a function whose first argument is its output."""
        out = kind()
        self.call(name, byref(out), *args)
        return out


class SymbolInfo(ctypes.Structure):
    """Dl_info."""

    _fields_ = (("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("start", c_void_p))


def export_at(address: int) -> str | None:
    """The exported symbol that starts exactly here."""
    info = SymbolInfo()
    ctypes.CDLL("libdl.so.2").dladdr(c_void_p(address), byref(info))
    return info.name.decode() if info.name and info.start == address else None


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Cuda(Library):
    def __init__(self) -> None:
        super().__init__("libcuda.so.1")
        self.call("cuInit", 0)
        self.device = self.get(c_int, "cuDeviceGet", 0)

    def uuid(self) -> str:
        raw = self.get(ctypes.c_ubyte * 16, "cuDeviceGetUuid", self.device)
        return f"GPU-{uuid.UUID(bytes=bytes(raw))}"


class ProcessInfo(ctypes.Structure):
    """nvmlProcessInfo_t."""

    _fields_ = (("pid", c_uint), ("used", c_uint64), ("gpu_instance", c_uint), ("compute", c_uint))


NOT_AVAILABLE = 2**64 - 1


class Nvml(Library):
    def __init__(self) -> None:
        super().__init__("libnvidia-ml.so.1")
        self.call("nvmlInit_v2")

    def device_count(self) -> int:
        return int(self.get(c_uint, "nvmlDeviceGetCount_v2").value)

    def device(self, gpu_uuid: str) -> c_void_p:
        handle = c_void_p()
        self.call("nvmlDeviceGetHandleByUUID", gpu_uuid.encode(), byref(handle))
        return handle

    def text(self, name: str, *args: Any) -> str:
        text = ctypes.create_string_buffer(96)
        self.call(name, *args, text, len(text))
        return text.value.decode()

    def used_bytes(self, device: c_void_p) -> int:
        total_free_used = (c_uint64 * 3)()
        self.call("nvmlDeviceGetMemoryInfo", device, total_free_used)
        return int(total_free_used[2])

    def processes(self, device: c_void_p) -> dict[int, int | None]:
        """Bytes by pid."""
        infos = (ProcessInfo * 256)()
        count = c_uint(len(infos))
        self.call("nvmlDeviceGetComputeRunningProcesses_v3", device, byref(count), infos)
        return {i.pid: None if i.used == NOT_AVAILABLE else i.used for i in infos[: count.value]}

    def usage(self, device: c_void_p) -> dict[str, Any]:
        """This process's memory and the device's."""
        processes = self.processes(device)
        # Inside a container NVML may give host pids; a lone process is this one all the same.
        pid = next(iter(processes)) if len(processes) == 1 else os.getpid()
        return {
            "process_bytes": processes.get(pid),
            "device_bytes": self.used_bytes(device),
            "pids": sorted(processes),
        }
