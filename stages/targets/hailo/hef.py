"""The header of a HEF: which chip it is for, and whether the file is whole."""

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from stages.lib.declare.errors import UserError
from stages.lib.step.console import warn

MAGIC = b"\x01HEF"
# By format version: the header's size, and where it holds the sizes of the sections that follow the protobuf.
FORMATS = {0: (32, ()), 1: (28, (16,)), 2: (44, (20,)), 3: (56, (20, 32))}
CHIPS_BY_CODE = {
    0: ("hailo8", "hailo8r"),
    1: ("hailo8", "hailo8r"),
    2: ("hailo8r", "hailo8"),
    3: ("hailo8l",),
    4: ("hailo15m",),
    5: ("hailo10h",),
    6: ("hailo15l",),
    103: ("hailo15h", "hailo10h"),
}

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


@dataclass(frozen=True)
class Header:
    format_version: int
    chip_code: int | None
    """None in a format newer than this reader."""


def read_header(hef: bytes) -> Header:
    if len(hef) < 12 or not hef.startswith(MAGIC):
        raise _damaged("it does not start as one does")
    version, protobuf_size = struct.unpack_from(">II", hef, len(MAGIC))
    if version not in FORMATS:
        return Header(version, None)
    header_size, size_offsets = FORMATS[version]
    if len(hef) < header_size:
        raise _damaged("its header is cut short")
    size = header_size + protobuf_size + sum(struct.unpack_from(">Q", hef, offset)[0] for offset in size_offsets)
    if len(hef) < size:
        raise _damaged(f"it has {len(hef):,} of its {size:,} bytes")
    if version == 0 and hashlib.md5(hef[header_size:size], usedforsecurity=False).digest() != hef[16:32]:
        raise _damaged("its checksum is wrong")

    message = _first_field(memoryview(hef)[header_size : header_size + protobuf_size])
    if not isinstance(message, memoryview):
        raise _damaged("it does not say which chip it is for")
    # Protobuf leaves out a field that is 0.
    code = _first_field(message)
    if isinstance(code, memoryview):
        raise _damaged("it does not say which chip it is for")
    return Header(version, code or 0)


def check_chip(header: Header, arch: str) -> None:
    chips = CHIPS_BY_CODE.get(header.chip_code, ()) if header.chip_code is not None else ()
    if arch in chips:
        return
    if chips and any(arch in known for known in CHIPS_BY_CODE.values()):
        raise UserError(f"the compiler made a HEF for {chips[0]}, and `arch` is {arch}. Does this `sdk` support it?")
    code = "" if header.chip_code is None else f", chip code {header.chip_code}"
    warn(f"edgekiln cannot confirm that this HEF (format {header.format_version}{code}) is for {arch}.")


def _first_field(message: memoryview) -> int | memoryview | None:
    """The value of field number 1."""
    return next((value for number, value in _fields(message) if number == 1), None)


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, kind = key >> 3, key & 7
        if kind == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if kind == _BYTES:
            size, position = _varint(message, position)
        elif kind in (_FIXED64, _FIXED32):
            size = 8 if kind == _FIXED64 else 4
        else:
            raise _damaged("its description is not a protobuf")
        if position + size > len(message):
            raise _damaged("its description is cut short")
        yield number, message[position : position + size]
        position += size


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise _damaged("its description is cut short")


def _damaged(reason: str) -> UserError:
    return UserError(f"what the compiler returned is not a whole HEF: {reason}. Run `dvc repro` to compile again.")
