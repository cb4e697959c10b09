"""`edgekiln build` reads params.yaml in one thread while it imports DVC in another."""

import sys

import pytest

from tests.support.models import classifier

WATCHED = """
import sys, threading
from edgekiln.cli import main

class Watch:
    def find_spec(self, name, *_):
        if threading.current_thread() is not threading.main_thread():
            print("imported in a thread:", name)

# Without the import of DVC, which could get to a package first.
sys.modules["edgekiln.parallel.build"] = type("module", (), {"build": lambda *_, **__: print("built") or True})
sys.meta_path.insert(0, Watch())
sys.argv[1:] = ["build"]
sys.exit(main())
"""


@pytest.mark.pipeline
def test_no_library_is_imported_beside_dvc_since_two_imports_at_once_can_deadlock(project):
    project.write_params({"models": {"m": {"onnx": project.add_model("data/m.onnx", classifier())}}})
    project.init_dvc()
    lines = project.run(sys.executable, "-c", WATCHED, env={"EDGEKILN_RUNTIME": "local"}).stdout.splitlines()
    packages = {line.split()[-1].split(".")[0] for line in lines if line.startswith("imported in a thread")}
    assert "built" in lines and not packages - sys.stdlib_module_names
