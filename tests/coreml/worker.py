"""Runs inside a Core ML toolchain, and calls functions for the tests. One start-up serves all of them."""

import contextlib
import gc
import io
import os
import pickle
import pkgutil
import sys
import traceback

from stages.lib.declare.errors import UserError


def answer(function, arguments, folder):
    with contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            outcome = "result", pkgutil.resolve_name(function)(*arguments)
        except UserError as error:
            outcome = "mistake", str(error)
        except Exception:
            outcome = "bug", traceback.format_exc()
    return *outcome, printed.getvalue()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        pickle.dump(answer(*pickle.load(sys.stdin.buffer)), answers)
        answers.flush()
        # coremltools collects garbage in every conversion, and would scan each loaded library again.
        gc.collect()
        gc.freeze()
