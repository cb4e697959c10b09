"""DVC's bookkeeping for a stage: `Stage.run`, split where the command runs so that several can run at once.

DVC alone decides what has changed and what its run cache holds. One process does this for every stage, because a
`dvc repro --single-item` for each would load the whole pipeline, and rewrite dvc.lock, every time.
"""

from collections.abc import Iterable
from contextlib import suppress

from dvc.exceptions import CheckoutError, CollectCacheError, DvcException
from dvc.repo.index import Index
from dvc.stage import PipelineStage
from dvc.stage import Stage as DvcStage
from dvc.stage.cache import RunCacheNotFoundError, RunCacheNotSupported

from edgekiln.console import say
from edgekiln.dvc_adapter.integrity import Integrity, resend_damaged
from edgekiln.dvc_adapter.outputs import clear_outputs_of
from edgekiln.dvc_adapter.repository import (
    LOCK,
    Outcome,
    Repository,
    Stage,
    StageError,
    check_what_is_fetched,
    describe,
    recorded_by,
    remote_errors,
)
from edgekiln.files import kept_on_failure
from edgekiln.records import Hashes
from edgekiln.run.job import GUARD
from edgekiln.run.written import note_outputs


class Ledger:
    def __init__(self, repository: Repository, hashes: Hashes, pull: bool) -> None:
        self._repo, self._project, self._pull = repository.in_dvc, repository.project, pull
        self.afresh: set[Stage] = set()
        """The stages that must run whatever is cached."""
        self._repository, self._hashes, self._integrity = repository, hashes, Integrity(repository, hashes)
        if pull:
            with remote_errors("Nothing was built."):
                check_what_is_fetched(self._repo)
                try:
                    self._repo.stage_cache.pull(None)
                except RunCacheNotSupported:
                    say("An HTTP remote has no run cache, so only the outputs that dvc.lock records are fetched.")

    def finish_without_running(self, stage: Stage) -> Outcome | None:
        """Skips, restores or fetches the stage, or has DVC run a user's own. None: run its command, then `record`."""
        try:
            return self._finish_without_running(stage)
        except DvcException as error:
            is_missing_data = not stage.in_dvc.cmd and not self._pull
            advice = ". `dvc pull`, or `edgekiln build --pull`, fetches it." if is_missing_data else ""
            raise StageError(describe(error) + advice) from None
        except Exception as error:
            # Each kind of remote raises its own library's errors, which have no common base class.
            if self._pull and not isinstance(error, StageError):
                raise StageError(f"it could not be fetched from DVC's remote: {describe(error)}") from None
            raise

    def record(self, stage: Stage) -> None:
        """Puts the outputs of a stage that has run into DVC's cache and run cache."""
        try:
            self._record(stage)
        except DvcException as error:
            raise StageError(describe(error)) from None

    def write_locks(self, stages: Iterable[Stage]) -> None:
        """Once, in the order given. If the host is killed first, the run cache still knows what was built."""
        by_file: dict[str, list[DvcStage]] = {}
        with kept_on_failure(self._project / LOCK):
            for stage in (stage.in_dvc for stage in stages):
                if isinstance(stage, PipelineStage):
                    by_file.setdefault(stage.path, []).append(stage)
                else:
                    stage.dump()
            for group in by_file.values():
                group[0].dvcfile.dump_stages(group, update_pipeline=False)

    def push(self, stages: Iterable[Stage]) -> None:
        with remote_errors("What was built is safe in the local cache: run the same command again."):
            if pushed := [stage.in_dvc for stage in stages]:
                self._push(pushed)

    def _finish_without_running(self, ours: Stage) -> Outcome | None:
        stage = ours.in_dvc
        if ours in self.afresh:
            stage.remove_outs()
            return None
        clear_outputs_of(self._repository, ours)
        lost = self._integrity.repair(ours)
        if not lost and not stage.changed():
            return Outcome.UNCHANGED
        if lost and ours.arguments is None and not self._pull:
            raise StageError(f"{lost[0].name} is damaged. `edgekiln build --pull` fetches it again.")
        if self._pull and (not stage.changed(allow_missing=True) or self._integrity.why_source_is_partial(ours)):
            if self._fetch(ours):
                return Outcome.RESTORED
            if stage.is_data_source and any(out.changed_cache() for out in stage.outs):
                raise StageError(
                    f"DVC's remote lacks some of the files of {stage.addressing}, or has damaged copies. "
                    "Run `edgekiln build --push` on a machine that has them."
                )
        if reason := self._integrity.why_source_is_partial(ours):
            raise StageError(reason)
        if ours.arguments is None:
            stage.run(pull=self._pull)
            return Outcome.BUILT
        stage.remove_outs()
        try:
            self._repo.stage_cache.restore(stage, pull=self._pull)
        except RunCacheNotFoundError:
            return None
        if self._record(ours):
            return Outcome.RESTORED
        stage.remove_outs()
        return None

    def _record(self, ours: Stage) -> bool:
        """False if the run cache has restored a damaged file."""
        stage = ours.in_dvc
        if ours.arguments == ["run", GUARD]:
            self._repository.reread_ignore_files()
        stage.save()
        # The cache may hold a damaged object under a new output's hash, and DVC would keep that one.
        if self._integrity.repair(ours):
            return False
        stage.commit()
        self._note(ours)
        return True

    def _note(self, ours: Stage) -> None:
        if ours.arguments and ours.folder == self._project:
            note_outputs(self._project, [out.def_path for out in ours.in_dvc.outs if not out.persist])

    def _push(self, stages: list[DvcStage]) -> None:
        """`dvc push --run-cache` leaves out the metrics that git keeps, and without them a scoring stage must rerun."""
        cache = self._repo.cache.local
        uncached = [out.hash_info for stage in stages for out in stage.outs if not out.use_cache and out.hash_info]
        own = (stage for stage in stages if not stage.is_import)
        cached = [info for stage in own for objects in stage.get_used_objs().values() for info in objects]
        # First, since DVC's push stops at a folder's listing that is damaged.
        resend_damaged(self._repo, {info.value for info in (*cached, *uncached)}, self._hashes)
        self._repo.cloud.push([info for info in uncached if cache.exists(info.value)])
        # Given the stages' names, DVC would load the whole pipeline twice for each. So it is shown only these stages.
        self._repo.index = Index(self._repo, stages)
        try:
            self._repo.push(run_cache=True)
        finally:
            vars(self._repo).pop("index", None)

    def _has_added_files(self, ours: Stage) -> bool:
        """A checkout would delete them."""
        folders = (out.fs_path for out in ours.in_dvc.outs if out.isdir())
        present = {path for folder in folders for path in self._repository.files_under(folder)}
        return bool(present - {file.path for file in recorded_by(ours)})

    def _fetch(self, ours: Stage) -> bool:
        """Whether the stage is up to date afterwards."""
        stage = ours.in_dvc
        with suppress(CheckoutError, CollectCacheError):
            if stage.is_import:
                # Its files are in the repository that they were imported from, or in that one's remote.
                self._repo.fetch([stage.addressing])
            else:
                for store, objects in stage.get_used_objs().items():
                    self._repo.cloud.pull(objects, odb=store)
            # A part of a folder would be taken for an edit to it, and be built from.
            is_whole = not any(out.changed_cache() for out in stage.outs if out.use_cache)
            if is_whole and not (stage.is_data_source and self._has_added_files(ours)):
                stage.checkout()
                self._note(ours)
        return not self._integrity.repair(ours) and not stage.changed()
