import json

import pytest

from edgekiln.errors import UserError
from edgekiln.run.job import find_job, name_from_dvc


@pytest.mark.parametrize(
    "address, name",
    [
        ("make@yolo-int8", "yolo-int8"),
        ("../edge/dvc.yaml:make@010", "010"),
        ("a:b@c/dvc.yaml:make@x", "x"),
        ("remake@x", None),
        ("make", None),
        ("", None),
    ],
)
def test_the_name_comes_from_dvc(address, name):
    assert name_from_dvc("make", address) == name


@pytest.mark.parametrize(
    "stage, name, message",
    [
        ("mkae", "a", "Did you mean 'make'"),
        ("make", None, "needs a name.*Choose from: a"),
        ("make", "../make/a", "params.yaml has no '../make/a'"),
        ("../config/make", "a", "no work to a stage"),
        ("make", "$(id)", r"has no '\$\(id\)'"),
    ],
)
def test_an_unknown_stage_or_name_is_refused(local, stage, name, message):
    local.stage("")
    with pytest.raises(UserError, match=message):
        find_job(local.root, stage, name)


@pytest.mark.parametrize(
    "edit, message",
    [
        ({"protocol": 2}, "is from another pipeline than the project's. Run `dvc repro`"),
        ({"needs": None}, "damaged"),
        ({"outputs": ["../x"]}, "damaged.*is not under"),
        ({"outputs": ["artifacts/../data"]}, "damaged.*is not under"),
        ({"outputs": ["data"]}, "damaged.*is not under"),
        ({"steps": [{"module": "a b", "toolchain": {"name": "bare", "sha256": "0" * 64}}]}, "damaged"),
        ({"steps": [{"module": "a", "toolchain": {"name": "../x", "sha256": "0" * 64}}]}, "damaged"),
        ({"steps": None}, "damaged"),
    ],
)
def test_a_job_that_cannot_be_trusted_is_refused(local, edit, message):
    local.stage("")
    file = local.root / "build/config/make/a.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(UserError, match=message):
        find_job(local.root, "make", "a")


def test_before_configure_the_message_says_what_to_run(local):
    with pytest.raises(UserError, match=r"build/config is missing\. Run `dvc repro`"):
        find_job(local.root, "make", "a")
