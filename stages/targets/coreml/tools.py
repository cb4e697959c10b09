"""Imports coremltools without its warnings about libraries that Linux lacks, and without its progress bars."""

import gc
import logging
import os
import warnings

os.environ["TQDM_DISABLE"] = "1"
logging.getLogger("coremltools").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", module=r"coremltools(\.|$)")

import coremltools as ct  # noqa: E402
from coremltools._deps import _kmeans1d as kmeans1d  # noqa: E402
from coremltools.converters.mil import Builder as mb  # noqa: E402
from coremltools.converters.mil.converter import mil_convert  # noqa: E402
from coremltools.converters.mil.mil import Operation, Program, Var, types  # noqa: E402
from coremltools.converters.mil.mil.scope import ScopeSource  # noqa: E402

# coremltools collects garbage several times in a conversion, and would look through every library's objects each time.
gc.freeze()

__all__ = ["Operation", "Program", "ScopeSource", "Var", "ct", "kmeans1d", "mb", "mil_convert", "types"]
