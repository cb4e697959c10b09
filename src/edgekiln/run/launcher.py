"""Runs inside a toolchain, on Python 3.10 or later, so it imports nothing of edgekiln's.

`launcher.py run MODULE ARGUMENT...` is `python -m MODULE ARGUMENT...`, with the bytecode that lies beside this file.
Python compares each entry's hash with the source as it imports, and compiles the source if they differ.

`launcher.py compile` replaces the sources that lie beside this file with their bytecode.
"""

import atexit
import gc
import marshal
import runpy
import sys
from importlib import machinery, util
from pathlib import Path

TABLE = "bytecode"
"""A marshalled dict, whose keys are paths such as stages/plan/__main__.py."""
CHECKED_HASH = (0b11).to_bytes(4, "little")
"""The flags of a .pyc file that is checked against its source (PEP 552)."""


def compiled(path: str, source: bytes) -> bytes:
    """Gives no bytes for a file with a syntax error, which is then reported when a step imports it."""
    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return b""
    return util.MAGIC_NUMBER + CHECKED_HASH + util.source_hash(source) + marshal.dumps(code)


def use_bytecode(package: str, table: dict[str, bytes]) -> None:
    """`package` is the folder of the `stages` package. Any __pycache__ in it is ignored."""

    class Loader(machinery.SourceFileLoader):
        def get_data(self, path: str) -> bytes:
            if path.endswith(".pyc"):
                return table.get(f"stages{self.path.removeprefix(package)}", b"")
            return super().get_data(path)

    def finder(folder: str) -> machinery.FileFinder:
        if not f"{folder}/".startswith(f"{package}/"):
            raise ImportError
        return machinery.FileFinder(folder, (Loader, machinery.SOURCE_SUFFIXES))

    sys.path_hooks.insert(0, finder)


def main() -> None:
    file = Path(__file__).with_name(TABLE)
    table = marshal.loads(file.read_bytes())
    if sys.argv[1] == "compile":
        file.write_bytes(marshal.dumps({path: compiled(path, source) for path, source in table.items()}))
        return
    sys.path[0] = str(Path.cwd())
    if (spec := util.find_spec("stages")) and spec.submodule_search_locations:
        use_bytecode(spec.submodule_search_locations[0], table)
    del sys.argv[:2]
    # Otherwise Python looks through every library's objects for garbage, several times, just before it exits.
    atexit.register(gc.freeze)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
