"""Keeps onnx-ir from importing SymPy until it needs it, which saves each step more than all its other imports take.

onnx-ir uses SymPy only for arithmetic on symbolic dimensions. No other library sees the stand-in.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# onnx-ir puts these in a table as it loads, and later calls them.
TABLED = ("Max", "Min", "Mod", "floor", "sqrt")


class _SymPyOnFirstUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in TABLED:
            return lambda *arguments: getattr(self._real(), name)(*arguments)
        return getattr(self._real(), name)

    def _real(self) -> ModuleType:
        self.withdraw()
        return importlib.import_module("sympy")

    def withdraw(self) -> None:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        stand_in = _SymPyOnFirstUse("sympy")
        sys.modules.setdefault("sympy", stand_in)
        try:
            super().exec_module(module)
        finally:
            stand_in.withdraw()


class OnnxIrFinder:
    """For sys.meta_path."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "onnx_ir" else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec
