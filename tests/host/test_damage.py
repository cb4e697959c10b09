"""Files that are damaged or incomplete, in the workspace, in DVC's cache or in the remote."""

import re
import shutil

import pytest

from tests.host.team import (
    assert_cache_intact,
    clone_of,
    command,
    cut_short,
    flip_a_bit,
    hashes,
    object_of,
    use_remote,
)

pytestmark = [pytest.mark.pipeline, pytest.mark.usefixtures("in_process")]

BODY, IMAGE = "artifacts/body/model.onnx", "data/images/0003.png"


@pytest.fixture
def remote(example, tmp_path):
    """What `dvc push` would have made of the example."""
    return shutil.copytree(example.root / ".dvc/cache", tmp_path / "remote")


@pytest.fixture
def clone(example, remote, tmp_path, local_runtime):
    clone = clone_of(example, tmp_path / "clone")
    use_remote(clone, remote)
    return clone


def test_what_was_damaged_in_the_remote_is_noticed_and_repaired_everywhere(example, remote, clone):
    cut_short(remote / object_of(example, BODY))
    clone.dvc("pull")
    cut_short(next(path for path in remote.glob("files/md5/*/*.dir") if "0003.png" in path.read_text()))
    said = command(clone.root, "doctor", status=1)
    for place in ("the workspace", "DVC's cache", "the remote"):
        assert re.search(f"{BODY} (is|and 1 more are) damaged in {place}", said)
    stopped = clone.dvc("repro", check=False)
    assert stopped.returncode and f"error: {BODY} was damaged" in stopped.stdout

    assert re.findall(r"\] (\S+) built", command(clone.root, "build", "--pull", "--push")) == ["cut@body"]
    assert hashes(clone.root, "artifacts") == hashes(example.root, "artifacts")
    for store in (clone.root / ".dvc/cache", remote):
        assert_cache_intact(store)
    command(clone.root, "doctor")


def test_build_repairs_damage_that_keeps_the_size(example, remote, clone):
    for path in (BODY, IMAGE):
        flip_a_bit(remote / object_of(example, path))
    clone.dvc("pull")
    assert f"{IMAGE} is damaged" in command(clone.root, "build", "body", status=1)
    assert (clone.root / "data.dvc").read_text() == (example.root / "data.dvc").read_text()

    # A teammate has sent the image again.
    (remote / object_of(example, IMAGE)).unlink()
    shutil.copyfile(example.root / IMAGE, remote / object_of(example, IMAGE))
    command(clone.root, "build", "--pull", "plan")
    assert re.findall(r"\] (\S+) built", command(clone.root, "build", "--push", "body")) == ["cut@body"]
    assert hashes(clone.root, "artifacts", "data") == hashes(example.root, "artifacts", "data")
    for store in (clone.root / ".dvc/cache", remote):
        assert_cache_intact(store)


@pytest.mark.parametrize("is_present", [True, False])
def test_build_never_restores_a_damaged_copy_from_the_cache(example, built, is_present):
    """Without the file and its entry in dvc.lock, only the run cache names the object."""
    flip_a_bit(built.root / ".dvc/cache" / object_of(built, BODY))
    if not is_present:
        (built.root / BODY).unlink()
        (built.root / "dvc.lock").unlink()
    assert ("cut@body built" in command(built.root, "build", "body")) != is_present
    assert hashes(built.root, "artifacts/body") == hashes(example.root, "artifacts/body")
    assert_cache_intact(built.root / ".dvc/cache")
    assert (built.root / ".dvc/cache" / object_of(built, BODY)).exists()
    assert not (built.root / "set-aside").exists()


def test_half_of_data_is_never_recorded_unless_on_purpose(built):
    record = (built.root / "data.dvc").read_text()
    for path in (f"data/images/{index:04}.png" for index in range(10, 20)):
        (built.root / ".dvc/cache" / object_of(built, path)).unlink()
        (built.root / path).unlink()
    stopped = built.dvc("repro", check=False)
    assert stopped.returncode and (built.root / "data.dvc").read_text() == record
    # As `dvc repro` leaves it when it is interrupted before the first stage.
    built.dvc("repro", "data.dvc")
    for said in (
        stopped.stdout,
        command(built.root, "build", "plan", status=1),
        command(built.root, "doctor", status=1),
    ):
        assert "10 of its 21 files did not arrive" in said and "run `dvc add data` and commit data.dvc" in said
    assert (built.root / "data.dvc").read_text() == record

    built.dvc("add", "data")
    built.commit()
    # A file that the cache still has may simply be deleted.
    (built.root / IMAGE).unlink()
    assert built.repro("plan") == ["plan@net"]
    assert "nfiles: 10" in (built.root / "data.dvc").read_text()


@pytest.mark.parametrize("fetched", ["nothing", "everything"])
def test_build_stops_at_a_checkout_that_was_cut_off_and_can_finish_it(example, remote, clone, fetched):
    if fetched == "everything":
        shutil.copytree(remote, clone.root / ".dvc/cache")
    shutil.copytree(example.root / "data", clone.root / "data", ignore=shutil.ignore_patterns("001*"))
    assert "as after a pull that was cut off" in command(clone.root, "build", "plan", status=1)
    command(clone.root, "build", "--pull", "plan")
    assert hashes(clone.root, "data") == hashes(example.root, "data")
    assert (clone.root / "data.dvc").read_text() == (example.root / "data.dvc").read_text()
