"""The CUDA driver through ctypes, so that an image needs no package to show that its GPUs work."""

from __future__ import annotations

import ctypes
from array import array
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from .stage import Failure, Options, require

# out[i] = i * i + seed
KERNEL = b"""
.version 6.3
.target sm_50
.address_size 64
.visible .entry squares(.param .u64 out, .param .u32 seed) {
    .reg .u32 i, value;
    .reg .u64 start, address;
    ld.param.u64 start, [out];
    ld.param.u32 value, [seed];
    mov.u32 i, %tid.x;
    mad.lo.u32 value, i, i, value;
    cvta.to.global.u64 start, start;
    mad.wide.u32 address, i, 4, start;
    st.global.u32 [address], value;
    ret;
}
"""
THREADS = 256


class Driver:
    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")

    def call(self, function: str, *arguments: Any) -> None:
        code = getattr(self.library, function)(*arguments)
        if code:
            name = c_char_p()
            self.library.cuGetErrorName(code, byref(name))
            raise Failure(
                f"{function} gave CUDA error {code} ({(name.value or b'unknown').decode()})"
            )

    def number(self, function: str, *arguments: Any) -> int:
        result = c_int()
        self.call(function, byref(result), *arguments)
        return result.value

    def devices(self) -> list[int]:
        self.call("cuInit", 0)
        return [
            self.number("cuDeviceGet", index)
            for index in range(self.number("cuDeviceGetCount"))
        ]

    def describe(self, device: int) -> dict[str, object]:
        name, memory = ctypes.create_string_buffer(256), c_size_t()
        self.call("cuDeviceGetName", name, len(name), device)
        self.call("cuDeviceTotalMem_v2", byref(memory), device)
        major, minor = (
            self.number("cuDeviceGetAttribute", attribute, device)
            for attribute in (75, 76)
        )
        return {
            "name": name.value.decode(),
            "capability": 10 * major + minor,
            "memory": memory.value,
        }

    def use(self, device: int) -> None:
        context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.call("cuCtxSetCurrent", context)

    def upload(self, content: bytes) -> c_uint64:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(len(content)))
        self.call("cuMemcpyHtoD_v2", address, content, c_size_t(len(content)))
        return address

    def download(self, address: c_uint64, size: int) -> bytes:
        content = ctypes.create_string_buffer(size)
        self.call("cuCtxSynchronize")
        self.call("cuMemcpyDtoH_v2", content, address, c_size_t(size))
        return content.raw


def kernel(_: Options) -> str:
    driver = Driver()
    devices = driver.devices()
    require(devices, "there is no GPU")
    for index, device in enumerate(devices):
        driver.use(device)
        module, function, seed = c_void_p(), c_void_p(), c_uint(7 + index)
        driver.call("cuModuleLoadData", byref(module), KERNEL)
        driver.call("cuModuleGetFunction", byref(function), module, b"squares")
        out = driver.upload(bytes(4 * THREADS))
        parameters = (c_void_p * 2)(ctypes.addressof(out), ctypes.addressof(seed))
        driver.call(
            "cuLaunchKernel",
            function,
            1,
            1,
            1,
            THREADS,
            1,
            1,
            0,
            None,
            parameters,
            None,
        )
        found = array("I", driver.download(out, 4 * THREADS)).tolist()
        require(
            found == [i * i + seed.value for i in range(THREADS)],
            f"GPU {index} computed wrong numbers",
        )
    return f"the right numbers on {len(devices)} GPU{'s' * (len(devices) > 1)}"
