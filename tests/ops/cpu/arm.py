"""The CPU backend with its NEON kernels, on an x86 host. They run under qemu, on this process's memory."""

import ctypes
import functools
import gc
import os
import struct
import subprocess
import threading
from pathlib import Path
from typing import Any

import numpy as np

from hf_exq.ops.launch.cpu import CpuLibrary, _Threads

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
PAGE = 4096
_ONE_THREAD = _Threads(None, 1)
_REGION_BITS = 33  # Two processes' mappings stay apart while each grows by less than 8 GiB.


def _regions(process: int) -> set[int]:
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if "[" not in line or "[heap]" in line)
    return {int(address, 16) >> _REGION_BITS for span in spans for address in span}


def _as_word(value: Any) -> int:
    if isinstance(value, ctypes.Structure):
        return ctypes.addressof(value)
    if isinstance(value, _Function):
        return value.address
    return value if isinstance(value, int) else ctypes.cast(value, ctypes.c_void_p).value or 0


class Server:
    """arm_server.cpp, which describes the protocol."""

    def __init__(self, folder: Path) -> None:
        program, source = folder / "arm_server", Path(__file__).with_name("arm_server.cpp")
        subprocess.run([COMPILER, "-std=c++17", "-O2", "-rdynamic", source, "-o", program], check=True)
        libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True).strip()
        self._lock, memory = threading.Lock(), os.open("/proc/self/mem", os.O_RDONLY)
        # The Cortex-A53 has only the first 64-bit instruction set, so anything newer fails here.
        command = [EMULATOR, "-cpu", "cortex-a53", "-L", Path(libc).resolve().parents[1], program, str(memory)]
        taken = {region + side for region in _regions(os.getpid()) for side in (-1, 0, 1, 2)}
        try:
            for _ in range(20):  # Each start has other random addresses.
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[memory]
                )
                self._take_answer()
                if not taken & _regions(self._process.pid):
                    return
                self.close()
        finally:
            os.close(memory)
        raise RuntimeError("qemu always has this process's addresses. Turn on the randomisation of address spaces.")

    def call(self, function: int, *arguments: Any) -> int:
        words = [*map(_as_word, arguments), *[0] * (6 - len(arguments))]
        with self._lock:
            collects = gc.isenabled()
            gc.disable()  # A finalizer may call a function too.
            try:
                if self._process.stdin.closed:
                    return 0  # Only finalizers come this late.
                self._process.stdin.write(struct.pack("7Q", function, *words))
                self._process.stdin.flush()
                return self._take_answer()
            finally:
                if collects:
                    gc.enable()

    def _read(self, size: int) -> bytes:
        if len(data := self._process.stdout.read(size)) < size:
            raise RuntimeError(f"The Arm kernels ended qemu with status {self._process.wait()}.")
        return data

    def _take_answer(self) -> int:
        """Writes only the bytes that changed, as Python's own objects share those pages."""
        result = int.from_bytes(self._read(8), "little")
        while address := int.from_bytes(self._read(8), "little"):
            before, after = np.frombuffer(self._read(2 * PAGE), np.uint8).reshape(2, PAGE)
            np.copyto(
                np.frombuffer((ctypes.c_char * PAGE).from_address(address), np.uint8), after, where=before != after
            )
        return result

    def close(self) -> None:
        self._process.communicate()


class _Function:
    def __init__(self, server: Server, address: int) -> None:
        self._server, self.address = server, address

    def __call__(self, *arguments: Any) -> int:
        return ctypes.c_int32(self._server.call(self.address, *arguments)).value


class _Functions:
    """Stands in for a `ctypes.CDLL`."""

    def __init__(self, server: Server, path: Path) -> None:
        self._find = functools.partial(server.call, 0, bytes(path))
        self._server = server

    def __getattr__(self, name: str) -> _Function:
        if not (address := self._find(name.encode())):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Function(self._server, address))


class ArmLibrary(CpuLibrary):
    def __init__(self, server: Server) -> None:
        self._server = server
        super().__init__("neon")

    def require(self, library: str) -> Any:
        if library not in self._libraries:
            self._libraries[library] = _Functions(self._server, self._build(library))
        return self._libraries[library]

    def launch_handle(self, stream: Any = None) -> int:
        """The server has one thread, even for a test that asks for more."""
        return ctypes.addressof(_ONE_THREAD)
