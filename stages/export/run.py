"""Runs the model in this folder, after `pip install -r requirements.txt`.

    python run.py IMAGE     prints the results as JSON, in the image's own pixels
    python run.py --check   exits 1 unless the known input gives the known outputs
    python run.py --time    prints the latency, for `edgekiln measure --from`

From Python, with this folder on `sys.path`:

    from run import load

    with load(threads=4) as model:
        print(model("photo.jpg"))

The code under stages/ is the code that scored the model, and manifest.json has its settings.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stages.export.device.model import Model

FOLDER = Path(__file__).absolute().parent
OLDEST_PYTHON = (3, 10)


def load(threads: int = 1) -> "Model":
    with _own_code():
        from stages.export.device.model import Model

        return Model(FOLDER, threads)


@contextmanager
def _own_code() -> Iterator[None]:
    """Keeps this folder's `stages` apart from any other, so that one program can load several exports."""

    def take_out() -> dict[str, object]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "stages"}

    others = take_out()
    sys.path.insert(0, str(FOLDER))
    try:
        yield
    finally:
        sys.path.remove(str(FOLDER))
        take_out()
        sys.modules.update(others)  # type: ignore[arg-type]


def main() -> int:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"error: this needs Python 3.10 or later, and {sys.executable} is {sys.version.split()[0]}.")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(FOLDER))
    try:
        from stages.export.device import cli

        return cli.main(FOLDER)
    except ImportError as error:
        if (error.name or "").partition(".")[0] == "stages":
            sys.exit(f"error: {FOLDER / 'stages'} is not whole ({error}). Copy the whole export again.")
        sys.exit(f"error: {error}. Install what {FOLDER / 'requirements.txt'} lists, with `pip install -r`.")


if __name__ == "__main__":
    sys.exit(main())
