import contextlib
import hashlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.lib.declare.errors import UserError
from stages.targets.hailo.hef import Header, check_chip, read_header

VERSIONS = (0, 1, 2, 3)


def hef(version, code=3, protobuf=None):
    """Laid out by the table of HailoRT's header versions, apart from the stand-in's writer."""
    header = (bytes([0x08, code]) if code else b"") + b"\x10\x80\x80\x01\x1a\x063.33.1"
    protobuf = b"\x12\x02ab\x0a" + bytes([len(header)]) + header if protobuf is None else protobuf
    weights = b"w" * 20 if version else b""
    rest = {
        0: bytes(4) + hashlib.md5(protobuf).digest(),
        1: struct.pack(">IQI", 0, 20, 0),
        2: struct.pack(">QQQQ", 0, 20, 0, 0),
        3: struct.pack(">QQIQQQ", 0, 15, 0, 5, 0, 0),
    }[version]
    return b"\x01HEF" + struct.pack(">II", version, len(protobuf)) + rest + protobuf + weights


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("code", [0, 3, 103])
def test_each_version_is_read(version, code):
    assert read_header(hef(version, code)) == Header(version, code)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_truncation_is_refused(version):
    whole = hef(version)
    for size in range(len(whole)):
        with pytest.raises(UserError, match="not a whole HEF"):
            read_header(whole[:size])


def test_a_wrong_checksum_is_refused():
    with pytest.raises(UserError, match="checksum"):
        read_header(hef(0)[:-1] + b"2")


@pytest.mark.parametrize(("code", "arch"), [(1, "hailo8"), (3, "hailo8l"), (103, "hailo10h"), (103, "hailo15h")])
def test_the_right_chip_passes_in_silence(code, arch, capsys):
    check_chip(Header(2, code), arch)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("code", "arch"), [(1, "hailo8l"), (3, "hailo8"), (103, "hailo8")])
def test_the_wrong_chip_is_refused(code, arch):
    with pytest.raises(UserError, match=f"`arch` is {arch}"):
        check_chip(Header(2, code), arch)


@pytest.mark.parametrize(
    ("content", "arch"), [(b"\x01HEF\0\0\0\x09" + bytes(99), "hailo8"), (hef(3, 77), "hailo8"), (hef(3), "hailo12l")]
)
def test_what_is_newer_than_the_reader_only_warns(content, arch, capsys):
    check_chip(read_header(content), arch)
    assert "cannot confirm" in capsys.readouterr().err


@st.composite
def mutants(draw):
    content = bytearray(hef(draw(st.sampled_from(VERSIONS))))
    for position, byte in draw(st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=4)):
        content[position] = byte
    return bytes(content)


random_protobufs = st.builds(hef, st.sampled_from(VERSIONS), protobuf=st.binary(max_size=40))
random_headers = st.binary(max_size=20).map(lambda inner: hef(2, protobuf=b"\x0a" + bytes([len(inner)]) + inner))


@given(st.binary(max_size=80) | mutants() | random_protobufs | random_headers)
def test_any_bytes_give_a_header_or_a_users_error(content):
    with contextlib.suppress(UserError):
        header = read_header(content)
        assert header.format_version == int.from_bytes(content[4:8], "big")
        check_chip(header, "hailo8l")
