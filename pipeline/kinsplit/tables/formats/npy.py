"""Matrices of vectors stored as plain bytes: `.npy` shards, and copies made in the work folder."""

import io
import struct
import threading
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from kinsplit.core.arrays import Array
from kinsplit.core.errors import InputError
from kinsplit.storage import scratch, store
from kinsplit.storage.store import File

HEADER_BYTES = 4096
#: Hold it while NumPy parses a header. In some releases of Python 3.11 and 3.12, the parser that
#: NumPy calls raises `SystemError` if two threads are in it.
PARSING = threading.Lock()


class Matrix(NamedTuple):
    """Where a matrix of `rows` vectors lies in a file. `offset` is in bytes."""

    url: str
    offset: int
    dtype: str
    rows: int
    dimensions: int
    fortran: bool = False
    #: The compressed member of an archive that holds it. It must be unpacked before it is read.
    member: str | None = None

    def ranges(self, start: int, stop: int) -> list[tuple[str, int, int]]:
        """The byte ranges of rows `start` to `stop`."""
        if self.fortran:
            spans = [(n * self.rows + start, n * self.rows + stop) for n in range(self.dimensions)]
        else:
            spans = [(start * self.dimensions, stop * self.dimensions)]
        size = np.dtype(self.dtype).itemsize
        return [(self.url, self.offset + a * size, self.offset + b * size) for a, b in spans]

    def read(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop`, in the stored type."""
        values = store.read_ranges(self.ranges(start, stop), np.dtype(self.dtype))
        return values.reshape((stop - start, self.dimensions), order="F" if self.fortran else "C")


def parse_header(url: str, what: str, head: bytes, size: int) -> Matrix:
    """Parse the first bytes of a `.npy` file of `size` bytes, or raise `InputError`.

    `what` names the file in messages.
    """
    stream = io.BytesIO(head)
    try:
        is_first = npy_format.read_magic(stream) == (1, 0)
        parse = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
        with PARSING:
            shape, fortran, dtype = parse(stream)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, struct.error) as error:
        message = f"{what} is not a readable .npy file ({error}). Write it again with numpy.save."
        raise InputError(message) from None
    if shape[:1] == (0,):
        return Matrix(url, 0, "<f2", 0, 0)
    if len(shape) != 2 or min(shape) < 1:
        raise InputError(f"{what} has shape {shape}. Save the vectors as (rows, dimensions).")
    if dtype.kind not in "fiu" or dtype.itemsize > 8:
        raise InputError(f"{what} holds values of type {dtype}. Save the vectors as float32.")
    expected = stream.tell() + shape[0] * shape[1] * dtype.itemsize
    if size != expected:
        problem = f"{what} has {size:,} bytes, but its shape {shape} needs {expected:,}"
        raise InputError(f"{problem}. It is cut short or damaged: copy it again.")
    return Matrix(url, stream.tell(), dtype.str, shape[0], shape[1], fortran)


def read_header(file: File) -> Matrix:
    """Describe the matrix in a `.npy` file, or raise `InputError` if it is not one of vectors."""
    head = store.read_ranges([(file.url, 0, min(file.size, HEADER_BYTES))], np.dtype(np.uint8))
    return parse_header(file.url, file.url, head.tobytes(), file.size)


def write(url: str, vectors: Array) -> Matrix:
    """Write (rows, dimensions) vectors to scratch, without a header."""
    scratch.write_array(url, vectors)
    return Matrix(url, 0, vectors.dtype.str, *vectors.shape)
