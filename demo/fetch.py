"""Downloads that are checked against a hash, and kept."""

import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable
from pathlib import Path

from stages.lib.declare.errors import UserError
from stages.lib.step.console import say
from stages.lib.step.files import sha256

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgekiln-demo"


def hub_file(repository: str, revision: str, name: str, digest: str) -> Path:
    """A file of the Hugging Face hub, or of the mirror that HF_ENDPOINT names."""
    url = f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co')}/{repository}/resolve/{revision}/{name}"

    def download(target: Path) -> None:
        with urllib.request.urlopen(url, timeout=60) as response, target.open("wb") as file:
            shutil.copyfileobj(response, file)

    return _kept(f"{repository} {name}", digest, download)


def wheel(requirement: str, platform: str, digest: str) -> Path:
    """Through pip, so that its index and proxy settings hold. The wheel is only unpacked, never installed."""

    def download(target: Path) -> None:
        options = ["--no-deps", "--only-binary=:all:", "--python-version=3.11", f"--platform={platform}"]
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
        subprocess.run([*pip, "download", *options, "--dest", target.parent, requirement], check=True)
        next(target.parent.glob("*.whl")).rename(target)

    return _kept(requirement, digest, download)


def _kept(label: str, digest: str, download: Callable[[Path], None]) -> Path:
    path = CACHE / digest
    if path.is_file() and sha256(path) == digest:
        return path
    say(f"downloading {label}")
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        partial = Path(folder, "download")
        try:
            download(partial)
        except (OSError, subprocess.CalledProcessError) as error:
            raise UserError(f"cannot download {label}: {error}. Check the network, and run `make` again.") from None
        if (found := sha256(partial)) != digest:
            raise UserError(f"{label} has the SHA-256 {found}, where {digest} was expected. It was not used.")
        partial.replace(path)
    return path
