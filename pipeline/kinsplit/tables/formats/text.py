"""Text tables as whole lines, whatever their compression, encoding and line ends."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TextIO

import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from kinsplit.core.errors import InputError
from kinsplit.storage import shard_file
from kinsplit.tables.formats import file_types

MAX_LINE_CHARACTERS = 2**23
MAX_COLUMNS = 10_000
_CHUNK_CHARACTERS = 2**21


class Chunk(NamedTuple):
    """Some rows of a text table. Each cell is text, or null if it is empty."""

    rows: int
    #: The table's columns, as far as these rows show them.
    header: list[str]
    #: Those of the wanted columns that it has.
    columns: dict[str, pa.Array]
    #: The wanted columns that hold lists or records, as JSON.
    nested: frozenset[str] = frozenset()
    #: Whether `\\` was read as an escape, where the format leaves that open.
    has_escapes: bool | None = None


@dataclass
class Lines:
    """An open text file, read in whole lines."""

    url: str
    _stored: BinaryIO
    _text: TextIO
    #: The lines read so far.
    count: int = 0

    @property
    def stored_bytes(self) -> int:
        """How much of the file has been read."""
        return self._stored.tell()

    def read(self, characters: int = _CHUNK_CHARACTERS) -> str:
        """Read about this many characters, up to and with a line feed. The end gives `""`."""
        text = self._text.read(characters)
        room = MAX_LINE_CHARACTERS - (len(text) - text.rfind("\n") - 1)
        rest = self._text.readline(room + 1)
        if len(rest.removesuffix("\n")) > room:
            number = self.count + text.count("\n") + 1
            raise InputError(
                f"{self.url}, line {number:,} has over {MAX_LINE_CHARACTERS:,} characters, which "
                f"is the limit. Check that the file is {file_types.of(self.url)}, one row a line."
            )
        text = (text + rest) if self.count else (text + rest).removeprefix("\ufeff")
        text += "" if text[-1:] in ("", "\n") else "\n"
        self.count += text.count("\n")
        return text


@contextmanager
def opened(url: str, encoding: str) -> Iterator[Lines]:
    """Open a file, compressed or not. Damage or a wrong encoding raises `InputError`."""
    with shard_file.opened(url, in_order=True) as stored, file_types.translate_damage(url):
        try:
            unpacked = compr[infer_compression(url)](stored, mode="rb")
            with io.TextIOWrapper(unpacked, encoding) as text:
                yield Lines(url, stored, text)
        except UnicodeError as error:
            raise InputError(
                f"{url} is not {encoding} text ({getattr(error, 'reason', error)}). Name its "
                "encoding with --encoding, which holds for all text tables, or save it as UTF-8. "
                "Windows often saves cp1252 or utf-16."
            ) from None


def check_width(url: str, columns: int) -> None:
    """Raise `InputError` if a table has more than `MAX_COLUMNS` columns."""
    if columns > MAX_COLUMNS:
        raise InputError(f"{url} has over {MAX_COLUMNS:,} columns, which is the limit.")
