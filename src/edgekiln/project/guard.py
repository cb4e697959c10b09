"""What protects a project under plain `dvc repro`: the stage `guard`, and the checks around every other stage.

DVC takes a second to import, so each check asks it only once something is amiss.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgekiln.errors import AlreadyReported, UserError
from edgekiln.files import content_of, overlap, write_whole
from edgekiln.programs import git, git_file
from edgekiln.records import Hashes, data_records, dvc_folder, read_yaml
from edgekiln.run import written
from edgekiln.run.claims import claimed_outputs
from edgekiln.run.job import Job


def guard(project: Path) -> None:
    written.make_links(project)
    clear_output_folders(project)
    written.write_markers(project)


def clear_output_folders(project: Path) -> None:
    """Sets aside each file that no stage wrote."""
    known = written.listed(project)
    folders = {*known, *_locked_folders(project), *claimed_outputs(project)}
    if any(written.files_in(project / folder) - known.get(folder, set()) for folder in folders):
        from edgekiln.dvc_adapter import Repository, clear_all_outputs

        with Repository.opened(project) as repository:
            clear_all_outputs(repository)


@contextmanager
def guarded(project: Path, job: Job) -> Iterator[None]:
    """Around a stage that DVC or the user runs. `edgekiln build` makes the same checks by itself."""
    if not (project / "dvc.lock").is_file() or not dvc_folder(project):
        yield
        return
    clear_output_folders(project)
    if job.needs.data and (reasons := undo_partial_records(project)):
        raise UserError(reasons[0])
    read = [*job.record["inputs"], *(["artifacts"] if job.needs.review else [])]
    _refuse_damage(project, [path for path in written.listed(project) if _overlaps(path, read)], job.needs.data)
    try:
        yield
    except AlreadyReported:
        # Any stage may read samples, but there are too many to look at them all before each one.
        _refuse_damage(project, [], with_data=not job.needs.data)
        raise
    # The user may have saved a file while this stage ran, where DVC is about to clear for the next.
    clear_output_folders(project)


def put_back_outputs(project: Path, label: str) -> None:
    """For a stage that is refused. DVC has deleted its outputs before it started the command."""
    from edgekiln.dvc_adapter import Repository, put_back

    with suppress(UserError), Repository.opened(project) as repository:
        for stage in repository.project_stages():
            if stage.label == label:
                put_back(stage)


def hash_data(project: Path) -> None:
    """From then on, a file that is missing from data/ is known to have been there."""
    with Hashes.remembered(project) as hashes:
        hashes.of_tracked(project, project / "data")


def _refuse_damage(project: Path, folders: list[str], with_data: bool) -> None:
    records = {project / folder: project / "dvc.lock" for folder in folders}
    records |= {file.with_suffix(""): file for file in data_records(project)} if with_data else {}
    texts = {file: content_of(file) or b"" for file in set(records.values())}
    with Hashes.remembered(project) as hashes:
        present = (path for path in records if path.exists())
        if all(hashes.of_tracked(project, path).encode() in texts[records[path]] for path in present):
            return
        from edgekiln.dvc_adapter import Integrity, Repository

        with Repository.opened(project) as repository:
            integrity = Integrity(repository, hashes)
            lost = [fault for stage in repository.needed_stages() for fault in integrity.repair(stage)]
    if lost:
        raise UserError(
            f"{lost[0].name} was damaged, and so was its copy in DVC's cache. `edgekiln build --pull --push` fetches "
            "or rebuilds it, and repairs the remote. With no remote, run `edgekiln build`."
        )


def undo_partial_records(project: Path) -> list[str]:
    """`dvc repro` records data/ as it finds it, before any stage runs. Gives why each record was put back from git."""
    reasons = []
    changed = git(
        project, "diff", "-z", "--name-only", "--relative", "--diff-filter=M", "HEAD", "--", "data.dvc", "data/*.dvc"
    )
    for name in filter(None, changed.split("\0")):
        committed = git_file(project, "HEAD", name) or b""
        before, now = read_yaml(committed), read_yaml(content_of(project / name))
        # The `deps` of an import change when `dvc update` moves it to another revision.
        if before.get("deps") != now.get("deps") or before.get("outs") in (None, now.get("outs")):
            continue
        from edgekiln.dvc_adapter import Integrity, Repository

        with Hashes.remembered(project) as hashes, Repository.opened(project) as repository:
            reason = Integrity(repository, hashes).why_partial(project / name, before["outs"])
        if reason:
            write_whole(project / name, committed)
            reasons.append(reason)
    return reasons


def _locked_folders(project: Path) -> list[str]:
    """The outputs that dvc.lock has for edgekiln's stages. A YAML parser would take too long for every stage."""
    text = (content_of(project / "dvc.lock") or b"").decode(errors="replace")
    entries = re.findall(r"^    cmd: edgekiln run .*\n(?:    .*\n)*?    outs:\n((?:    .*\n)+)", text, re.MULTILINE)
    return [path for path in re.findall(r"path:\s+(\S+)", "".join(entries)) if _overlaps(path, written.WATCHED)]


def _overlaps(path: str, others: Iterable[str]) -> bool:
    return any(overlap(Path(path), Path(other)) for other in others)
