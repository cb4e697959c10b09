"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import Arrays, Decoding, origin


def steps(outputs: Arrays, decoding: Decoding) -> Iterator[str]:
    yield origin(outputs, decoding, "one vector")
    yield "Divide it by its length. The dot product of two such vectors is their cosine."
