"""Reads NumPy's files, in any thread."""

import io
import threading
from pathlib import Path

import numpy as np

PARSING = threading.Lock()
"""To be held while NumPy reads a file's header. It does so with `ast`, which fails now and then if two threads are in
it at once, in early releases of Python 3.11 (python/cpython issue 106905)."""


def read_array(content: bytes) -> np.ndarray:
    """Of an .npy file."""
    with PARSING:
        return np.load(io.BytesIO(content), allow_pickle=False)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Of an .npz file."""
    with PARSING, np.load(path, allow_pickle=False) as file:
        return dict(file)
