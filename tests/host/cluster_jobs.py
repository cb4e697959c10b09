"""A DVC project whose jobs are a few lines of Python each, so that a build costs little but its overheads."""

import json
import sys
import textwrap

from edgekiln.dvc_adapter import create_throwaway
from edgekiln.packed import PROTOCOL
from edgekiln.toolchain.spec import folder_hash
from tests.host.cluster import ADDRESS
from tests.host.standin import PRELUDE, StandIn

CONFIGURE = """\
import json, sys
from pathlib import Path
for label, job in json.loads(Path("jobs.json").read_text()).items():
    file = Path(sys.argv[2], "out/build/config", label.replace("@", "/") + ".json")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(job))
"""


class Jobs(StandIn):
    def __init__(self, root, runtime="local"):
        super().__init__(root, runtime)
        create_throwaway(root)
        self.write("stages/config/__main__.py", CONFIGURE)
        self.write("stages/script.py", PRELUDE + 'exec(job["script"])\n')
        self._toolchain = {"name": "bare", "sha256": folder_hash(root, "bare")}
        self.jobs = {}

    def add(self, name, script="(out / 'result').touch()", *, reads=(), needs=None, **toolchain):
        """Defines make@NAME. A script finds `job`, `scratch` and `out` defined."""
        self.jobs[f"make@{name}"] = {
            "protocol": PROTOCOL,
            "name": name,
            "script": textwrap.dedent(script),
            "steps": [{"module": "stages.script", "toolchain": self._toolchain | toolchain}],
            "inputs": list(reads),
            "outputs": [f"artifacts/{name}"],
            "needs": needs or {},
        }

    def save(self):
        report = {"protocol": PROTOCOL, "steps": [], "outputs": [], "needs": {}, "settings": {"targets": {}}}
        self.write("jobs.json", json.dumps(self.jobs | {"report": report}))
        each = {
            job["name"]: {"deps": [f"build/config/make/{job['name']}.json", *job["inputs"]], "outs": job["outputs"]}
            for job in self.jobs.values()
        }
        make = {"foreach": each, "do": {"cmd": "edgekiln run make", "outs": ["artifacts/${key}"]}}
        most = max(len(item["deps"]) for item in each.values())
        for item in each.values():
            item["deps"] += [f"stages/unused{index}" for index in range(most - len(item["deps"]))]
        for index in range(most):
            self.write(f"stages/unused{index}", "")
        make["do"]["deps"] = [f"${{item.deps[{index}]}}" for index in range(most)]
        configure = {"cmd": "edgekiln run configure", "deps": ["jobs.json"], "outs": ["build/config"]}
        self.write("dvc.yaml", json.dumps({"stages": {"configure": configure, "make": make}}))

    def start_on(self, cluster, *options, address=ADDRESS, **env):
        self.save()
        return start_build(cluster, self.root, "--ray", address, *options, env=self.env | env)


def start_build(cluster, root, *options, env):
    return cluster.start(sys.executable, "-m", "edgekiln", "build", *options, cwd=root, env=env)
