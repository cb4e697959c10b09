"""A project whose code is one file, and `eject`."""

import zipfile

import pytest

from edgekiln.errors import UserError
from edgekiln.files import write_files
from edgekiln.packed import ARCHIVE, ORIGINALS, code_root
from edgekiln.project import pipeline
from tests.host.standin import REPOSITORY
from tests.host.team import command, copy_of, hashes, promised


@pytest.fixture
def packed(example, tmp_path, local_runtime):
    project = copy_of(example, tmp_path / "packed")
    write_files(project.root, {ORIGINALS: pipeline.archive(pipeline.read_pipeline(project.root))})
    (project.root / ".gitignore").write_text("*.zip\n/data\n")
    assert command(project.root, "upgrade", "--pack").splitlines()[-1].split() == ["configure"]
    assert not (project.root / "stages").exists()
    return project


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """Only the pipeline's files, packed."""
    monkeypatch.setenv("EDGEKILN_CACHE", str(tmp_path / "cache"))
    files = pipeline.read_pipeline(REPOSITORY)
    write_files(tmp_path / "bare", pipeline.project_files(files, files, packed=True))
    return tmp_path / "bare"


@pytest.mark.pipeline
def test_packing_and_ejecting_rebuild_nothing_and_change_no_artifact(example, packed):
    assert packed.repro() == ["configure"]
    command(packed.root, "run", "quantize", "int8")
    assert promised(packed.root) == promised(example.root)
    command(packed.root, "check")
    assert "different pipeline" not in command(packed.root, "doctor")
    packed.commit()
    assert "sqnr_db" in packed.dvc("plots", "show", "--show-vega", "plots/int8/outputs.json").stdout

    command(packed.root, "eject")
    assert pipeline.read_pipeline(packed.root) == pipeline.read_pipeline(example.root)
    assert set(packed.repro()) <= {"configure"}
    assert promised(packed.root) == promised(example.root)


@pytest.mark.pipeline
def test_an_experiment_in_a_temporary_folder_finds_the_code(packed):
    packed.commit()
    said = packed.dvc("exp", "run", "--temp", "-S", "gates.int8.sqnr_db.min=11", "report").stdout
    assert "Running stage 'configure'" in said and "Running stage 'report'" in said


@pytest.mark.slow
def test_a_packed_project_verifies(packed):
    assert command(packed.root, "verify").endswith("body: identical\nint8: identical\n")


def test_the_archive_depends_on_content_alone():
    files = {"stages/b.py": b"b", "stages/a.py": b"a"}
    assert pipeline.archive(files) == pipeline.archive(dict(sorted(files.items())))
    assert pipeline.archive(files) != pipeline.archive(files | {"stages/a.py": b"A"})


def test_a_change_to_the_unpacked_copy_is_undone_before_it_is_used(bare):
    file = code_root(bare) / "stages/lib/step/job.py"
    file.unlink()
    file.write_text("changed")
    (file.parent / "console.py").unlink()
    assert hashes(code_root(bare), "stages/lib/step") == {
        path: digest for path, digest in hashes(REPOSITORY, "stages/lib/step").items() if "__pycache__" not in path
    }


def test_a_damaged_archive_is_named(bare):
    (bare / ARCHIVE).write_bytes((bare / ARCHIVE).read_bytes()[:1000])
    with pytest.raises(UserError, match=r"pipeline\.zip is damaged\. Restore it"):
        code_root(bare)


def test_code_that_was_unzipped_by_hand_is_refused_until_eject_tells_dvc_of_it(bare):
    with zipfile.ZipFile(bare / ARCHIVE) as archive:
        archive.extractall(bare, [name for name in archive.namelist() if name.startswith("stages/")])
    (bare / "stages/lib/step/job.py").write_text("# Mine.\n")
    assert "Run `edgekiln eject`" in command(bare, "run", "configure", status=1)
    command(bare, "eject")
    assert (bare / "stages/lib/step/job.py").read_text() == "# Mine.\n"
    assert (bare / "dvc.yaml").read_text() == (REPOSITORY / "dvc.yaml").read_text()
    assert "already" in command(bare, "eject")


def test_eject_overwrites_nothing(bare):
    write_files(bare, {"stages/report/__main__.py": b"mine"})
    before = hashes(bare)
    assert "stages/report/__main__.py is in the way" in command(bare, "eject", status=1)
    assert hashes(bare) == before
