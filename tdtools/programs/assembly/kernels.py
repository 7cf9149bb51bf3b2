"""Checks the arrays of a `kernel` or `table` line against their task, and packs them into lanes."""

from typing import NamedTuple

import numpy as np

from tdtools.errors import BuildError
from tdtools.programs.operations.lanes import Kernel, Lane
from tdtools.programs.operations.table import TABLE_BYTES
from tdtools.programs.simulator.kernels import KernelArrays, pack
from tdtools.programs.simulator.memory import TYPES, Array, cast

_KERNEL_AXES = 4


class NamedArray(NamedTuple):
    """An array, with the name that the text gives it."""

    name: str
    array: Array

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """Its outputs, inputs, height and width. Three axes are refused as ambiguous."""
        if self.array.ndim not in (1, 2, _KERNEL_AXES) or not self.array.size:
            cause = "but a kernel is outputs × inputs × height × width"
            raise BuildError(f"{self.name} has the shape {self.array.shape}, {cause}")
        return (*self.array.shape, *[1] * (_KERNEL_AXES - self.array.ndim))

    @property
    def table(self) -> bytes:
        if self.array.nbytes != TABLE_BYTES:
            size = self.array.nbytes
            raise BuildError(f"{self.name} has {size:,} bytes, but a table has {TABLE_BYTES}")
        return self.array.tobytes()

    def converted(self, shape: tuple[int, ...], element_type: str | None) -> Array:
        """Return the array in a kernel's type, if it has that shape and its values fit."""
        (name, array), dtype = self, TYPES[element_type]
        if (
            array.shape + (1,) * (len(shape) - array.ndim) != shape
            or array.dtype.kind not in "biuf"
        ):
            raise BuildError(
                f"{name} has {array.dtype} of {array.shape}, but the task needs {shape}"
            )
        converted = cast(array, dtype)
        is_kept = (
            np.isfinite(converted) == np.isfinite(array)
            if dtype.kind == "f"
            else converted == array
        )
        if not is_kept.all():
            raise BuildError(f"{name} has values that {element_type} cannot hold")
        return converted

    def packed(
        self, kernel: Kernel | None, bias: "NamedArray | None", table: bytes
    ) -> tuple[list[Lane], bytes]:
        """Return the lanes of these weights, and their bytes."""
        if not kernel:
            raise BuildError("it has a kernel, but is no convolution")
        if kernel.unknown:
            raise BuildError(f"its kernel cannot be packed: {kernel.unknown[0].reason}")
        if kernel.palette_bits or kernel.ocg_stride or kernel.phases > 1:
            raise BuildError(
                "its kernel cannot be packed with a palette, upsampling or an ocg stride"
            )
        if kernel.has_bias != bool(bias):
            raise BuildError("bias=FILE.npy must be given exactly if ne.bias_enable is 1")
        outputs = kernel.groups * kernel.outputs
        shape = outputs, kernel.inputs, kernel.height, kernel.width
        biases = bias.converted((outputs,), "fp16") if bias else None
        return pack(kernel, KernelArrays(self.converted(shape, kernel.element_type), biases), table)
