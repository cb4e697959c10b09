"""`edgekiln build --ray` beside `build -j 2`, and what the driver uses for each job. It needs root, as the tests do."""

import argparse
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.build import artifact_hashes, example_project
from benchmarks.common import REPOSITORY, USAGE_LAUNCHER, Usage, print_table
from tests.host.cluster import ADDRESS, Cluster
from tests.host.cluster_jobs import Jobs

ON_CLUSTER = ("--ray", ADDRESS)
SLEEP = "time.sleep(0.1); (out / 'result').write_text(job['name'])"


def _build(cluster: Any, root: Path, *options: str, env: dict[str, str] | None = None) -> Usage:
    command = [sys.executable, "-S", "-c", USAGE_LAUNCHER, sys.executable, "-m", "edgekiln", "build", *options]
    started = time.perf_counter()
    process = cluster.start(*command, cwd=root, env=env)
    output, cpu_seconds, peak_kb = process.communicate()[0].rsplit("\0", 2)
    if process.returncode:
        sys.exit(output)
    return Usage(time.perf_counter() - started, float(cpu_seconds), int(peak_kb) / 1024, output)


def _beside_local(cluster: Any, models: int, zoo: bool) -> None:
    """The workers start with empty caches, and the idle cluster keeps running during the local build."""
    roots = [example_project(cluster.projects / name, zoo, models).root for name in ("local", "remote")]
    local, remote = _build(cluster, roots[0], "-j", "2"), _build(cluster, roots[1], *ON_CLUSTER)
    if artifact_hashes(roots[0]) != artifact_hashes(roots[1]):
        sys.exit("the two builds' artifacts differ")
    title = f"{models} {'real' if zoo else 'tiny'} models, {3 * models} targets"
    row = [title, f"{local.seconds:.1f}", f"{remote.seconds:.1f}", f"{remote.seconds / local.seconds:.2f}"]
    print_table(["Build", "`-j 2` (s)", "Two one-CPU workers (s)", "Ratio"], [row])


def _driver_row(cluster: Any, count: int) -> list[object]:
    """Each job lists the real pipeline's code among its files, and has an input of its own."""
    jobs = Jobs(cluster.projects / f"jobs-{count}")
    for folder in ("lib", "targets", "tasks"):
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY / "stages" / folder, jobs.root / "stages" / folder, ignore=litter)
    for index in range(count):
        jobs.add(f"job{index}", SLEEP)
    jobs.save()
    used = _build(cluster, jobs.root, *ON_CLUSTER, env=jobs.env)
    return [f"{count:,}", f"{used.seconds:.0f}", f"{used.cpu_seconds:.1f}", f"{used.peak_mb:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["build", "driver"])
    parser.add_argument("--models", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="generated models, which need no zoo")
    parser.add_argument("--jobs", type=int, nargs="+", default=[100, 1000])
    args = parser.parse_args()
    with Cluster() as cluster:
        cluster.start_head()
        for name in ("one", "two"):
            cluster.start_worker(name)
        if args.only != "driver":
            _beside_local(cluster, args.models, not args.tiny)
        if args.only != "build":
            rows = [_driver_row(cluster, count) for count in args.jobs]
            print_table(["Jobs", "Build (s)", "Driver's CPU time (s)", "Driver's peak (MB)"], rows)


if __name__ == "__main__":
    main()
