"""The file formats that kinsplit reads, told by their names, and the refusal of damaged files."""

import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from gzip import BadGzipFile

import pyarrow as pa

from kinsplit.core.errors import InputError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

#: Levels of lists and records within a column.
MAX_NESTING = 64

_PACKED = r"(\.(gz|bz2|xz|zst))?$"
_BAD_COMPRESSION = (BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error, ZstdError)
_DAMAGE = (pa.ArrowException, EOFError, *_BAD_COMPRESSION)


class Format(StrEnum):
    PARQUET = "Parquet"
    DELIMITED = "CSV"
    JSON_LINES = "JSON Lines"
    NPY = ".npy"
    NPZ = ".npz"


_ENDINGS = {
    Format.PARQUET: r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|br|lz4))?$",
    Format.DELIMITED: r"\.(csv|tsv|tab|txt)" + _PACKED,
    Format.JSON_LINES: r"\.(jsonl|ndjson|json)" + _PACKED,
    Format.NPY: r"\.npy$",
    Format.NPZ: r"\.npz$",
}
_ENDING = re.compile("|".join(f"(?P<{f.name}>{e})" for f, e in _ENDINGS.items()), re.IGNORECASE)


def stated(url: str) -> Format | None:
    """The format that the name's ending states."""
    found = _ENDING.search(url)
    return Format[str(found.lastgroup)] if found else None


def of(url: str) -> Format:
    """A shard's format. Hive and Trino write Parquet under names without an ending."""
    return stated(url) or Format.PARQUET


def is_text(url: str) -> bool:
    return of(url) in (Format.DELIMITED, Format.JSON_LINES)


def stem(name: str) -> str:
    """Return a name without its format's ending, compression included."""
    return _ENDING.sub("", name)


def unreadable(url: str, cause: object) -> InputError:
    """Make the error for a damaged file, with the first line of its cause."""
    brief = str(cause).strip().partition("\n")[0].rstrip(".")
    remedy = "Replace it or leave it out"
    if not stated(url):
        remedy = "Tables in other formats end in .csv, .tsv or .jsonl, and .gz, .bz2, .xz or .zst"
    return InputError(f"{url} is not a readable {of(url)} file ({brief}). {remedy}.")


@contextmanager
def translate_damage(url: str) -> Iterator[None]:
    """Tell a damaged file, which no retry mends, from a failure of the storage."""
    try:
        yield
    except _DAMAGE as error:
        raise unreadable(url, error) from None
    except OSError as error:
        # Arrow and bz2 report damage as a bare OSError. The system's errors have a number.
        if error.errno or type(error) is not OSError:
            raise
        raise unreadable(url, error) from None
