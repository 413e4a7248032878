"""Loads the emulator's module, and runs it as one more backend."""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import json
import os
import threading
import types
from pathlib import Path
from unittest import mock

import torch

from order_calib.runtime import backends

# How the emulator's error begins when it meets PTX that it has not been taught.
UNSUPPORTED = "unsupported PTX"

_ONE_PATCH = threading.Lock()


def required():
    """Whether it is a failure, and not a skip, when the kernels cannot be emulated."""
    return bool(os.environ.get("CI"))


def _module_path(folder):
    return Path(folder) / f"_native{importlib.machinery.EXTENSION_SUFFIXES[0]}"


def absence(folder):
    """Why there is no module to test, if there is none."""
    if _module_path(folder).exists():
        return None
    return f"{folder} holds no module: `make emulator` builds one if it finds nvcc 11.8 or later"


def load_module(folder):
    path = _module_path(folder)
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}._native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Emulator:
    def __init__(self, module):
        self.module, self.library = module, ctypes.CDLL(module.__file__)
        word = ctypes.c_uint64
        self.library.emulator_allow.argtypes = [word] * 3
        self.library.emulator_run.argtypes = [ctypes.c_char_p, *[word] * 4]
        self.library.emulator_run.restype = self.library.emulator_count.restype = ctypes.c_char_p
        self.library.emulator_count.argtypes = [ctypes.c_bool, ctypes.c_double]
        self.scratch_byte = 0xFF
        kernels = {name: self._checked(run) for name, run in vars(module.cuda_kernels()).items()}
        self.backend = backends.Backend("emulator", types.SimpleNamespace(**kernels))

    def _checked(self, kernel):
        """The kernel as a GPU gets it: with no threads, and with scratch that may hold anything."""

        def run(fields, threads, device, stream, scratch, size):
            ctypes.memset(scratch, self.scratch_byte, size)
            with self.tensors_only():
                self.library.emulator_allow(scratch, scratch + size, scratch)
                return kernel(fields, 0, device, stream, scratch, size)

        return run

    @contextlib.contextmanager
    def tensors_only(self):
        """Kernels may touch the tensors whose address is taken in here, and no other memory."""

        def data_ptr(tensor):
            start = torch._C.TensorBase.data_ptr(tensor)
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            end = start + (last + 1) * tensor.element_size() if tensor.numel() else start
            self.library.emulator_allow(start, end, tensor.untyped_storage().data_ptr())
            return start

        try:
            with _ONE_PATCH, mock.patch.object(torch.Tensor, "data_ptr", data_ptr):
                yield
        finally:
            self.library.emulator_forget_regions()

    @contextlib.contextmanager
    def counting(self, share=1.0):
        """Gives a list that ends up with the counts of every launch. See runtime.cpp.

        Only that `share` of each launch's blocks runs. See grid.h.
        """
        launches = []
        self.library.emulator_count(True, share)
        try:
            yield launches
        finally:
            launches.extend(map(json.loads, self.library.emulator_count(False, 1).splitlines()))

    def run(self, ptx, tensor, *, blocks=1, threads=32, shared_bytes=0):
        """Runs the kernel `test` of some PTX, whose one argument points to the tensor."""
        with self.tensors_only():
            shape = blocks, threads, shared_bytes
            if error := self.library.emulator_run(ptx.encode(), *shape, tensor.data_ptr()):
                raise RuntimeError(error.decode())
