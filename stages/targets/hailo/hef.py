"""The header of a HEF: which chip it is for, and whether the file is whole."""

import hashlib
import struct
from dataclasses import dataclass

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue, UInt64Value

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

    return Header(version, _chip_code(hef[header_size : header_size + protobuf_size]))


def _chip_code(description: bytes) -> int:
    """The first field of the first field. Protobuf's wrapper types read that one, and pass over the others."""
    try:
        header = BytesValue.FromString(description).value
        if header and not BytesValue.FromString(header).value:
            return int(UInt64Value.FromString(header).value)
    except DecodeError:
        raise _damaged("its description is not a whole protobuf") from None
    raise _damaged("it does not say which chip it is for")


def check_chip(header: Header, arch: str) -> None:
    chips = CHIPS_BY_CODE.get(header.chip_code, ()) if header.chip_code is not None else ()
    if arch in chips:
        return
    if chips and any(arch in known for known in CHIPS_BY_CODE.values()):
        raise UserError(f"the compiler made a HEF for {chips[0]}, and `arch` is {arch}. Does this `sdk` support it?")
    code = "" if header.chip_code is None else f", chip code {header.chip_code}"
    warn(f"edgekiln cannot confirm that this HEF (format {header.format_version}{code}) is for {arch}.")


def _damaged(reason: str) -> UserError:
    return UserError(f"what the compiler returned is not a whole HEF: {reason}. Run `dvc repro` to compile again.")
