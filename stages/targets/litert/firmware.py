"""C++ sources with which firmware compiles a file in, for TFLite Micro."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

HEADER, SOURCE = "model_data.h", "model_data.cc"
# MicroMutableOpResolver's methods, where they are not the operator's name in camel case.
_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2", "ethos-u": "EthosU"}

_HEADER = """\
// {file} for TFLite Micro, as edgekiln exported it. manifest.json says how to feed it and read it.
#pragma once

#include <cstddef>

namespace {space} {{

constexpr std::size_t kModelBytes = {size};
extern const unsigned char kModel[kModelBytes];
{arena}
constexpr int kOperatorCount = {count};

// Takes a tflite::MicroMutableOpResolver<kOperatorCount>, and returns whether it now has every operator.
template <typename Resolver>
bool RegisterOperators(Resolver& resolver) {{
  return {calls};
}}

}}  // namespace {space}
"""
_ARENA = """
// With the reference kernels on x86-64, for an arena that is aligned to 16 bytes. A 32-bit chip needs a little less,
// and optimized kernels may need more. MicroInterpreter::arena_used_bytes() gives the figure on yours.
constexpr std::size_t kArenaBytes = {};
"""
_SOURCE = """\
#include "{header}"

alignas(16) const unsigned char {space}::kModel[{space}::kModelBytes] = {{
{rows}
}};
"""


def sources(name: str, file: str, content: bytes, micro: Mapping[str, Any]) -> dict[str, str]:
    """`micro` is the entry of provenance.json."""
    space, arena = f"model_{re.sub(r'[^A-Za-z0-9]+', '_', name)}", micro["metrics"].get("arena_bytes")
    operators: Sequence[str] = micro["operators"]
    calls = (f"resolver.Add{_METHODS.get(each, each.title().replace('_', ''))}() == 0" for each in operators)
    header = _HEADER.format(
        file=file,
        space=space,
        size=len(content),
        arena=_ARENA.format(arena) if arena else "",
        count=len(operators),
        calls=" &&\n         ".join(calls),
    )
    rows = "\n".join(f"{','.join(map(str, content[start : start + 28]))}," for start in range(0, len(content), 28))
    return {HEADER: header, SOURCE: _SOURCE.format(header=HEADER, space=space, rows=textwrap.indent(rows, "  "))}
