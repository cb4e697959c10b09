"""Text files as people save them: any of Unicode's encodings, any line ending."""

import codecs
from pathlib import Path

from stages.lib.declare.errors import UserError

MAX_TEXT_BYTES = 1 << 30


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text with no byte order mark, and with every line ending as a line feed."""
    size = path.stat().st_size
    if size > max_bytes:
        raise UserError(f"{path} holds {size:,} bytes, and the limit is {max_bytes:,}. Is it the right file?")
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: it holds zero bytes. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """The lines that hold something, stripped."""
    return [stripped for line in read_text(path, max_bytes).split("\n") if (stripped := line.strip())]
