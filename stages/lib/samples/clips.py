"""Video files: which frames a clip has, and the pixels of one of them. OpenCV decodes, with its own FFmpeg."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import stages
from stages.lib.samples.decode import MAX_PIXELS, BadSample
from stages.lib.step.files import FRAME, TIME, checked_path, sha256

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv")
MAX_FRAMES = 1_000_000
# A header often gives the length only roughly.
_LEAST_SHARE, _SLACK_FRAMES = 0.95, 2

if stages.OWN_PROCESS:
    # A playlist under a clip's name would make FFmpeg open the files and addresses in it.
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "format_whitelist;mov,avi,matroska,mpeg,mpegts,mpegvideo,asf"
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"


@dataclass(frozen=True)
class Frame:
    path: Path
    sha256: str
    number: int
    time: int
    """In milliseconds."""

    @property
    def entry(self) -> dict[str, Any]:
        return {"path": self.path.as_posix(), "sha256": self.sha256, FRAME: self.number, TIME: self.time}


def is_clip(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextmanager
def _opened(path: Path, upright: bool = True) -> Iterator[cv2.VideoCapture]:
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        if not capture.isOpened():
            raise BadSample("it is damaged or cut short, or is no video that OpenCV can decode")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, float(upright))
        yield capture
    finally:
        capture.release()


def _time(capture: cv2.VideoCapture) -> int:
    return round(capture.get(cv2.CAP_PROP_POS_MSEC))


def frames_of(path: Path) -> list[Frame]:
    """It decodes them all, since only that finds a clip that is cut short."""
    with _opened(path) as capture:
        stated, rate = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS) or 1
        if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            raise BadSample(f"its frames are over the limit of {MAX_PIXELS:,} pixels")
        times: list[int] = []
        while max(stated, len(times)) <= MAX_FRAMES and capture.grab():
            times.append(_time(capture))
    if max(stated, len(times)) > MAX_FRAMES:
        raise BadSample(f"it is over the limit of {MAX_FRAMES:,} frames; cut it into shorter clips")
    if not times:
        raise BadSample("no frame of it can be decoded; if it plays, save it again as H.264")
    # With a varying frame rate, the stated count follows from the duration.
    if max(len(times), max(times) * rate / 1000) < _LEAST_SHARE * stated - _SLACK_FRAMES:
        raise BadSample(f"it is damaged or cut short: only {len(times)} of its {stated:.0f} frames can be decoded")
    digest = sha256(path)
    return [Frame(path, digest, number, time) for number, time in enumerate(times)]


_CHECKING = threading.Lock()


@lru_cache(maxsize=4096)
def _check(path: str, digest: str, *stamp: int) -> None:
    checked_path({"path": path, "sha256": digest})


def read_frame(entry: Mapping[str, Any], upright: bool = True, alpha: bool = False) -> np.ndarray:
    """As `decode_image` gives an image. `entry` is a `Frame`'s."""
    path = Path(entry["path"])
    with _CHECKING:
        stamp = (path.stat().st_ino, path.stat().st_size, path.stat().st_ctime_ns) if path.is_file() else ()
        _check(entry["path"], entry["sha256"], *stamp)
    # A seek goes by the mean frame rate, so where that varies it lands elsewhere, and the frames must be counted.
    for start in (entry[FRAME], 0):
        with _opened(path, upright) as capture:
            if start:
                capture.set(cv2.CAP_PROP_POS_FRAMES, start)
            if all(capture.grab() for _ in range(entry[FRAME] - start + 1)) and _time(capture) == entry[TIME]:
                return cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGBA if alpha else cv2.COLOR_BGR2RGB)
    raise BadSample(f"its frame {entry[FRAME]} cannot be decoded")
