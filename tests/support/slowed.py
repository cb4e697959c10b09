"""Runs a benchmark step inside its toolchain, as if the artifact took twice as long as float."""

import importlib
from unittest import mock

from stages.lib.convert import benchmark


def run(module, job):
    with mock.patch.object(benchmark, "interleaved_medians", lambda *calls: [0.002, 0.001]):
        importlib.import_module(module).main(job)
