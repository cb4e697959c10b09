"""An edgekiln project in a temporary folder, built in this process (quick) or by real DVC."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from ruamel.yaml import YAML

from stages.lib.step.job import Job
from stages.step import main_of
from stages.verdict.settings import VerdictSettings
from stages.verdict.verdict import verdict

REPOSITORY = Path(__file__).parents[2]
TARGET_STAGES = ("cut", "quantize", "evaluate", "benchmark")


class Project:
    def __init__(self, root):
        self.root = Path(root)
        self.params = {}
        for folder in ("data", "metrics"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        self._copy("docker")

    def write_params(self, params):
        """Text is written as it is. A dict gets `models`, which is required."""
        if isinstance(params, str):
            (self.root / "params.yaml").write_text(params, encoding="utf-8")
            return
        self.params = json.loads(json.dumps({"models": {}} | params))
        YAML().dump(self.params, self.root / "params.yaml")

    def add_model(self, path, model, **options):
        onnx.save(model, str(self._made(path)), **options)
        return path

    def add_images(self, folder, count, size=(24, 32), seed=0):
        """Smooth colour fields, each with a brightness of its own, so that models tell them apart."""
        random = np.random.default_rng(seed)
        for index in range(count):
            coarse = (random.random((4, 4, 3)) * random.uniform(40, 255, 3)).astype(np.uint8)
            image = Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)
            image.save(self._made(f"{folder}/{index:04}.png"))
        return folder

    def link(self, path, source):
        """A copy of a file or folder. Not a link, which a container could not follow."""
        copy = shutil.copytree if Path(source).is_dir() else shutil.copyfile
        options = {"copy_function": shutil.copyfile, "dirs_exist_ok": True} if Path(source).is_dir() else {}
        copy(source, self._made(path), **options)
        for folder in filter(Path.is_dir, [self.root / path, *(self.root / path).glob("**/")]):
            folder.chmod(0o755)
        return path

    def read_json(self, path):
        return json.loads((self.root / path).read_text(encoding="utf-8"))

    def metrics(self, name):
        return self.read_json(f"metrics/{name}.json")

    def verdict(self, name):
        """Of a build in this process, which has no lock and no base."""
        with contextlib.chdir(self.root):
            return verdict(VerdictSettings.from_json(self.read_json("build/config/report.json")["settings"]), name)

    def run_stages(self, *addresses):
        """`configure`, then each STAGE@NAME, in this process. A user's mistake is raised as a UserError."""
        hashes = {folder.name: "0" * 64 for folder in (self.root / "docker").iterdir()}
        with self.scratch() as scratch:
            main_of("stages.config")(Job("configure", scratch, settings={"toolchains": hashes}))
            self._move(scratch, ["build/config", "build/results/_index.json"])
        for address in addresses:
            self.run_stage(address)

    def build(self, *names, skip=("benchmark",)):
        """Every stage that these `cut` and `quantize` targets need, or all such targets, in this process."""
        self.run_stages()
        targets = self.read_json("build/config/report.json")["settings"]["targets"]
        names = names or list(targets)
        for model in dict.fromkeys(targets[name]["model"] for name in names):
            for stage in ("plan", "prepare", "calibrate"):
                self.run_stage(f"{stage}@{model}")
        for name in names:
            for stage in TARGET_STAGES:
                if stage not in skip and (self.root / f"build/config/{stage}/{name}.json").exists():
                    self.run_stage(f"{stage}@{name}")

    def init_dvc(self):
        """Makes this a git and DVC repository with the pipeline in it, and tracks data/."""
        self._copy("stages", "dvc.yaml", ".gitignore", ".dvcignore", ".gitattributes")
        if not (self.root / "params.yaml").exists():
            self.write_params({})
        self.run("git", "init", "-q", "-b", "main")
        self.dvc("init", "-q")
        self.dvc("config", "core.check_update", "false")
        self.dvc("add", "-q", "data")

    def run(self, *command, check=True, env=None):
        """Output and errors come back together, as `stdout`."""
        result = subprocess.run(
            [str(part) for part in command],
            cwd=self.root,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not check or result.returncode == 0, result.stdout
        return result

    def dvc(self, *arguments, **options):
        return self.run(sys.executable, "-m", "dvc", *arguments, **options)

    def edgekiln(self, *arguments, **options):
        return self.run(sys.executable, "-m", "edgekiln", *arguments, **options)

    def commit(self):
        self.run("git", "add", "-A")
        self.run("git", "commit", "-qm", "Build")

    def repro(self, *arguments, **options):
        """The stages that really ran."""
        return re.findall(r"^Running stage '(.+)':", self.dvc("repro", *arguments, **options).stdout, re.MULTILINE)

    def run_stage(self, address, run_step=None):
        """Gives what each `run_step(step, job_file, scratch)` returned. By default a step runs in this process."""
        file = Path(f"build/config/{address.replace('@', '/')}.json")
        spec = self.read_json(file)
        with self.scratch() as scratch:
            results = [(run_step or step_in_process)(step, file, scratch) for step in spec["steps"]]
            for output in () if spec["steps"] else spec["outputs"]:
                (scratch / "out" / output).mkdir(parents=True)
            self._move(scratch, spec["outputs"])
        return results

    @contextlib.contextmanager
    def scratch(self):
        with tempfile.TemporaryDirectory(dir=self.root.parent) as scratch, contextlib.chdir(self.root):
            yield Path(scratch)

    def _move(self, scratch, outputs):
        for output in outputs:
            shutil.rmtree(self.root / output, ignore_errors=True)
            (scratch / "out" / output).replace(self._made(output))

    def _made(self, path):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        return self.root / path

    def _copy(self, *names):
        for name in names:
            if (REPOSITORY / name).is_dir():
                litter = shutil.ignore_patterns("__pycache__")
                shutil.copytree(REPOSITORY / name, self.root / name, ignore=litter, dirs_exist_ok=True)
            else:
                shutil.copyfile(REPOSITORY / name, self.root / name)


def step_in_process(step, job_file, scratch):
    main_of(step["module"])(Job.load(job_file, scratch))
