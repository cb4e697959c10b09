"""A session with Hailo's SDK: the folders and variables that it needs, its logs, and its errors in plain words."""

import errno
import importlib
import os
import re
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.step.job import Job
from stages.targets.hailo.folders import SCRIPT, copy_present
from stages.targets.hailo.settings import HailoSettings

CONSOLE_LOG = "console.log"
SDK_LOGS = "etc/hailo/dfc"
CHECK_DONE = "etc/hailo/check_system_requirements_was_called"
SHOWN_LINES = 12
RELOCK = "Its environment is incomplete. Run `edgekiln toolchain lock WHEEL`, then `dvc repro`."

# The SDK's exception classes move between releases, so they are told apart by name and text.
ADVICE = {
    "ResourceExhausted": "Memory ran out: lower `batch_size`.",
    "NegativeSlopeExponentNonFixable": "A layer's range is too wide for 8 bits. Check `mean` and `std`, and that the "
    "images are like the real ones; or give that layer 16 bits with a `quantization_param` command in `script`.",
    "BackendValueError": "Check `mean` and `std`, and that the calibration images are real ones.",
    "Mapping Failed|Agent infeasible|No valid partition": "The model does not fit this chip. Try a smaller input, an "
    "earlier `cut.outputs`, a higher `compression_level`, or `compiler_optimization_level: max`.",
}


@dataclass(frozen=True)
class Sdk:
    client: Any
    """The `hailo_sdk_client` module."""
    project: Path
    folder: Path
    """The working directory during the session, since the SDK writes there."""
    home: Path
    """What the SDK takes for its virtual environment. Its allocator logs only there."""
    logs: Path

    @property
    def version(self) -> str:
        return str(self.client.__version__)

    def open(self, har: Path, arch: str) -> Any:
        with self.doing(f"opening {har}"):
            return self.client.ClientRunner(hw_arch=arch, har=str(self.project / har))

    @contextmanager
    def doing(self, activity: str, advise: Callable[[str], str] | None = None) -> Iterator[None]:
        """Turns any error of the SDK into a message, since its errors do not separate a user's mistake from a bug."""
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            (self.logs / "traceback.log").write_text(traceback.format_exc())
            text = f"{type(error).__name__}: {error}".strip()
            lines = text.splitlines()
            shown = "".join(
                f"\n    {line[:300]}" for line in lines[:SHOWN_LINES] + ["..."] * (len(lines) > SHOWN_LINES)
            )
            advice = advise(text) if advise else _known_advice(text + self.log_text())
            raise UserError(f"Hailo's compiler failed while {activity}:{shown}\n{advice}".rstrip()) from None

    def log_text(self) -> str:
        """All that the SDK has logged so far. The copy of its console is whole only once the session has ended."""
        return plain_text([self.logs / CONSOLE_LOG, *self.folder.glob("*.log"), *self.home.glob(f"{SDK_LOGS}/*.log")])

    def emulate(self, runner: Any, context: Any, samples: Any, batch_size: int) -> list[np.ndarray]:
        """The emulator's outputs as a list, whichever form it returns them in."""
        outputs = runner.infer(context, samples, batch_size=batch_size)
        if isinstance(outputs, dict):
            outputs = list(outputs.values())
        return [np.asarray(output) for output in (outputs if isinstance(outputs, list | tuple) else [outputs])]


@contextmanager
def session(job: Job) -> Iterator[Sdk]:
    project, logs, folder, home = Path.cwd(), job.logs, job.work / "sdk", job.work / "sdk-home"
    folder.mkdir()
    _make_home(home)
    gpu = any(step["toolchain"].get("gpu") for step in job.steps)
    variables = {"VIRTUAL_ENV": str(home), "CONDA_PREFIX": str(home), "MPLBACKEND": "Agg"}
    variables |= {"USER": os.environ.get("USER", "edgekiln")} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    before = dict(os.environ)
    os.environ.update(variables)
    # The host sets one thread to make artifacts reproducible. A HEF never is, so the SDK may use all cores.
    os.environ.pop("OMP_NUM_THREADS", None)
    os.chdir(folder)
    try:
        with console_copied_to(logs / CONSOLE_LOG):
            with Sdk(None, project, folder, home, logs).doing("loading", lambda _: RELOCK):
                sdk = Sdk(importlib.import_module("hailo_sdk_client"), project, folder, home, logs)
            _check_generation(sdk.version, HailoSettings.of(job).arch)
            if gpu:
                _check_gpu()
            yield sdk
    finally:
        os.chdir(project)
        os.environ.clear()
        os.environ.update(before)
        copy_present(folder, logs, "*.log", SCRIPT)
        # Under a name of its own, since the two folders hold different logs of the same names.
        shutil.copytree(home / SDK_LOGS, logs / "dfc")


def _make_home(home: Path) -> None:
    """The SDK logs under $VIRTUAL_ENV, and its compiler aborts if that is read-only, or shared with another run.

    So each run gets a writable folder that links to the environment.
    """
    (home / SDK_LOGS).mkdir(parents=True)
    (home / CHECK_DONE).touch()
    for name in ("bin", "lib"):
        (home / name).symlink_to(Path(sys.prefix, name))


def _known_advice(text: str) -> str:
    return next((advice for pattern, advice in ADVICE.items() if re.search(pattern, text)), "")


def _check_generation(version: str, arch: str) -> None:
    """The host checks a wheel, but cannot see into the vendor's image."""
    needed = 3 if arch.startswith("hailo8") else 5
    if (int(version.partition(".")[0]) >= 5) != (needed == 5):
        raise UserError(f"`sdk` holds version {version} of Hailo's compiler, and {arch} needs version {needed}.x.")


def _check_gpu() -> None:
    """Without one the SDK falls back to the CPU. It picks its GPU as it loads, so TensorFlow must come second."""
    if not importlib.import_module("tensorflow").config.list_physical_devices("GPU"):
        raise UserError(
            "`gpu` is true, but the compiler sees no GPU. It needs the NVIDIA Container Toolkit, a GPU with under 5% "
            "of its memory in use, and CUDA's libraries: use Hailo's suite image, or put the line "
            "`tensorflow[and-cuda]` in the toolchain's extra.in and run `edgekiln toolchain lock WHEEL`."
        )


@contextmanager
def console_copied_to(log: Path) -> Iterator[None]:
    """Redirects the file descriptors through `tee`, which keeps what native code prints even if it crashes."""
    tee = subprocess.Popen(["tee", "-i", log], stdin=subprocess.PIPE, stdout=2)
    assert tee.stdin is not None
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in saved:
        os.dup2(tee.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
        tee.stdin.close()
        try:
            tee.wait(timeout=5)
        except subprocess.TimeoutExpired:
            # One of the SDK's worker processes still holds the pipe.
            tee.terminate()
            tee.wait()


def plain_text(paths: list[Path]) -> str:
    """The logs joined, without their colours."""
    text = "\n".join(path.read_text(errors="replace") for path in paths if path.is_file())
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
