"""Builds a project, leaving the same files and the same dvc.lock as `dvc repro`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from edgekiln.cluster.options import ClusterOptions
from edgekiln.dvc_adapter import Ledger, Outcome, Repository
from edgekiln.errors import UserError
from edgekiln.hashes import Hashes
from edgekiln.parallel.executor import Executor, LocalExecutor
from edgekiln.parallel.scheduler import Scheduler
from edgekiln.parallel.selection import select
from edgekiln.parallel.view import View
from edgekiln.project.config import Config
from edgekiln.run.guard import undo_partial_records
from edgekiln.run.results import print_results
from edgekiln.run.written import is_guarded, make_links


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build(
    project: Path,
    config: Config,
    names: Sequence[str],
    jobs: int | None,
    *,
    pull: bool = False,
    push: bool = False,
    cluster: ClusterOptions | None = None,
) -> bool:
    """Gives whether every stage succeeded. A failure stops only the stages that need its outputs.

    `config` shows that params.yaml is valid and within its limits, which DVC's own reader does not check.
    """
    with Repository.locked(project) as repository, Hashes.remembered(project) as hashes, ExitStack() as connection:
        # An interrupted `dvc repro` may have left one. The source's own stage then says what is missing.
        undo_partial_records(project)
        if is_guarded(project):
            make_links(project)
        stages = repository.project_stages()
        order = repository.build_order(select(stages, names))
        if (pull or push) and not repository.default_remote():
            raise UserError("--pull and --push need a default remote. Add one: dvc remote add --default NAME URL")
        ledger, view = Ledger(repository, hashes, pull), View(len(order))
        own = set(stages)
        job_of = {stage: config.jobs[stage.label] for stage in order if stage in own and stage.label in config.jobs}
        executor: Executor = LocalExecutor(job_of, view, jobs or core_count())
        if cluster:
            from edgekiln.cluster.connection import connected
            from edgekiln.cluster.executor import ClusterExecutor

            connection.enter_context(connected(cluster.address))
            executor = ClusterExecutor(project, job_of, view, executor, cluster)
        scheduler = Scheduler(order, job_of, ledger, view, executor)
        outcomes = scheduler.outcomes
        try:
            with view.shown():
                scheduler.run()
        finally:
            scheduler.write_locks()
        view.summary()
        succeeded = [stage for stage in order if outcomes[stage] not in (Outcome.FAILED, Outcome.SKIPPED)]
        if push:
            ledger.push(succeeded)
        written = {path for stage in succeeded if stage in job_of for path in job_of[stage].outputs}
        if scored := [name for name in config.targets if f"metrics/{name}.json" in written]:
            print_results(project, scored)
        return len(succeeded) == len(order)
