"""Matrices of vectors stored as plain bytes: `.npy` shards, and copies made in the work folder."""

import io
import struct
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from kinsplit.arrays import Array
from kinsplit.errors import InputError
from kinsplit.runtime import store
from kinsplit.runtime.store import File

_HEADER_BYTES = 4096


class Matrix(NamedTuple):
    url: str
    offset: int
    dtype: str
    rows: int
    width: int
    fortran: bool = False

    def ranges(self, start: int, stop: int) -> list[tuple[str, int, int]]:
        """The byte ranges of rows `start` to `stop`."""
        if self.fortran:
            spans = [(n * self.rows + start, n * self.rows + stop) for n in range(self.width)]
        else:
            spans = [(start * self.width, stop * self.width)]
        size = np.dtype(self.dtype).itemsize
        return [(self.url, self.offset + a * size, self.offset + b * size) for a, b in spans]

    def read(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop`, in the stored type."""
        values = store.read_ranges(self.ranges(start, stop), np.dtype(self.dtype))
        return values.reshape((stop - start, self.width), order="F" if self.fortran else "C")


def read_header(file: File) -> Matrix:
    """The shape and type of an `.npy` shard, checked against its size."""
    head = store.read_ranges([(file.url, 0, min(file.size, _HEADER_BYTES))], np.dtype(np.uint8))
    stream = io.BytesIO(head.tobytes())
    try:
        is_first_version = npy_format.read_magic(stream) == (1, 0)
        if is_first_version:
            shape, fortran, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, fortran, dtype = npy_format.read_array_header_2_0(stream)
    except (ValueError, TypeError, SyntaxError, TokenError, struct.error) as error:
        raise InputError(
            f"{file.url} is not a readable .npy file ({error}). Write it again with numpy.save."
        ) from None
    if shape[:1] == (0,):
        return Matrix(file.url, 0, "<f2", 0, 0)
    if len(shape) != 2 or min(shape) < 1:
        raise InputError(
            f"{file.url} has shape {shape}. Save one vector a row, shaped (rows, dimensions)."
        )
    if dtype.kind not in "fiu" or dtype.itemsize > 8:
        raise InputError(f"{file.url} holds values of type {dtype}. Save the vectors as float32.")
    expected = stream.tell() + shape[0] * shape[1] * dtype.itemsize
    if file.size != expected:
        raise InputError(
            f"{file.url} has {file.size:,} bytes, but its shape {shape} needs {expected:,}. "
            "It is cut short or damaged: copy it again."
        )
    return Matrix(file.url, stream.tell(), dtype.str, shape[0], shape[1], fortran)
