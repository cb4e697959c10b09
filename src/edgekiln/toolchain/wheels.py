"""Downloads a lock's wheels on the host, so that an image builds with no network and proxies need no care."""

import sys
from pathlib import Path

from edgekiln.files import cache_folder, link_or_copy, locked, replacing, sha256
from edgekiln.programs import run_with_progress

# Both bases are Debian 12, with glibc 2.36. pip does not work out the older tags by itself.
PLATFORMS = (*(f"manylinux_2_{minor}_x86_64" for minor in range(36, 4, -1)), "manylinux2014_x86_64", "linux_x86_64")

INDEX_ADVICE = "Check the network. pip and uv use their own settings for a mirror or a proxy."


def download_wheels(requirements: Path, python_version: str, target: Path) -> None:
    """Puts into `target` the linux/amd64 wheel of every line of a hash-locked requirements file."""
    cached = cache_folder("wheels") / f"{sha256(requirements)[:16]}-py{python_version}"
    with locked(cached.with_name(f"{cached.name}.lock"), "downloading the same wheels"):
        if not cached.is_dir():
            with replacing(cached) as partial:
                partial.mkdir()
                command: list[str | Path] = [
                    *(sys.executable, "-m", "pip", "download", "--disable-pip-version-check", "--progress-bar=off"),
                    *("--require-hashes", "--no-deps", "--only-binary=:all:", "--implementation=cp"),
                    f"--python-version={python_version}",
                    *(f"--platform={platform}" for platform in PLATFORMS),
                    *("--requirement", requirements.absolute(), "--dest", partial),
                ]
                run_with_progress(command, "downloading the locked wheels", INDEX_ADVICE, cwd=partial)
    target.mkdir(parents=True, exist_ok=True)
    for wheel in cached.iterdir():
        link_or_copy(wheel, target / wheel.name)
