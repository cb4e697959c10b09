"""The host's side: checking the user's wheel, and locking what it needs. Nothing here asks a package index."""

import pytest
from packaging.requirements import Requirement
from ruamel.yaml import YAML

from edgekiln.errors import UserError
from edgekiln.toolchain.sdk import check, fill_context, lock, locked_entries
from edgekiln.toolchain.spec import Toolchain
from tests.hailo.harness import add_wheel
from tests.hailo.wheel import PINS, write_wheel
from tests.support.project import REPOSITORY


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("EDGEKILN_CACHE", str(tmp_path / "cache"))


def toolchain(project, sdk, name="hailo8"):
    return Toolchain(project.root, name, "0" * 64, sdk)


def refusal(project, sdk, name="hailo8"):
    with pytest.raises(UserError) as caught:
        check(toolchain(project, sdk, name))
    return str(caught.value)


def add_package(project, name, version, tag="py3-none-any"):
    return write_wheel(project.root / "vendor", version, (), name, tag)


def pins(project, file, name="hailo8"):
    return [entry.split()[0] for entry in locked_entries(project.root / "docker" / name / file).values()]


@pytest.mark.parametrize(("name", "wheel"), [("hailo8", "compiler-3.33.1"), ("hailo10", "compiler-5.")])
@pytest.mark.parametrize("sdk", [{}, {"wheel": "vendor/absent.whl", "sha256": "0" * 64}])
def test_with_no_wheel_it_says_which_to_get(project, sdk, name, wheel):
    message = refusal(project, sdk, name)
    assert all(part in message for part in (wheel, "Developer Zone", "vendor/", "dvc pull"))


def test_a_wrong_hash_shows_both(project):
    sdk = add_wheel(project.root)
    message = refusal(project, sdk | {"sha256": "f" * 64})
    assert sdk["sha256"] in message and "f" * 64 in message


def test_with_no_hash_it_gives_the_line_to_paste(project):
    sdk = add_wheel(project.root)
    assert YAML().load(refusal(project, {"wheel": sdk["wheel"]}).splitlines()[-1]) == {"sdk": sdk}


@pytest.mark.parametrize(("version", "name", "right"), [("5.1.0", "hailo8", "3.x"), ("3.33.1", "hailo10", "5.x")])
def test_the_wrong_generation_names_the_right_one(project, version, name, right):
    assert f"you need version {right}" in refusal(project, add_wheel(project.root, version=version), name)


def test_other_files_are_named_for_what_they_are(project):
    assert "is hailort, not Hailo's Dataflow Compiler" in refusal(project, add_wheel(project.root, name="hailort"))
    (project.root / "vendor/login.whl").write_text("<html>Please sign in</html>")
    assert "cannot be read as a wheel" in refusal(project, {"wheel": "vendor/login.whl"})


def test_the_shipped_lock_fits_3_33_1_and_no_other(project):
    listed = (REPOSITORY / "docker/hailo8/requirements.in").read_text().splitlines()[1:]
    assert {*PINS, "tensorflow==2.18.0"} <= set(listed)
    check(toolchain(project, add_wheel(project.root, requires=listed)))
    on_debian = {Requirement(pin).name for pin in pins(project, "requirements-3.11.txt")}
    assert {Requirement(line).name for line in listed} <= on_debian

    older = add_wheel(project.root, version="3.30.0", requires=["numpy==1.23.3"])
    assert f"needs numpy==1.23.3. Run `edgekiln toolchain lock {older['wheel']}`" in refusal(project, older)


def test_lock_reads_the_wheels_own_metadata(project, capsys):
    for package in (("always", "1.0"), ("always", "2.0"), ("newer", "1.0"), ("mine", "1.0")):
        add_package(project, *package)
    requires = ["always<2", 'newer; python_version > "3.10"', 'absent; sys_platform == "win32"', 'doc; extra == "doc"']
    sdk = add_wheel(project.root, version="5.1.0", requires=requires)
    (project.root / "docker/hailo10/extra.in").write_text("mine\n")
    message = refusal(project, sdk, "hailo10")
    assert "has no lock" in message and f"Run `edgekiln toolchain lock {sdk['wheel']}`" in message

    lock(project.root, project.root / sdk["wheel"])

    assert YAML().load(capsys.readouterr().out) == {"sdk": sdk}
    assert pins(project, "requirements.txt", "hailo10") == ["always==1.0", "mine==1.0"]
    assert pins(project, "requirements-3.11.txt", "hailo10") == ["always==1.0", "mine==1.0", "newer==1.0"]
    check(toolchain(project, sdk, "hailo10"))


def test_a_pin_with_no_wheel_for_debians_python_gives_way_there_only(project, tmp_path):
    add_package(project, "plots", "3.5.2", "cp310-cp310-manylinux2014_x86_64")
    (project.root / "vendor/plots-3.5.2.tar.gz").touch()
    later = add_package(project, "plots", "3.6.3")
    add_package(project, "plots", "3.7.0")
    sdk = add_wheel(project.root, requires=["plots==3.5.2"])
    (project.root / sdk["wheel"]).rename(project.root / "vendor/download (1).whl")
    sdk["wheel"] = "vendor/download (1).whl"

    lock(project.root, project.root / sdk["wheel"])
    (tmp_path / "context").mkdir()
    fill_context(toolchain(project, sdk), tmp_path / "context", "3.11")

    assert pins(project, "requirements.txt") == ["plots==3.5.2"]
    assert pins(project, "requirements-3.11.txt") == ["plots==3.6.3"]
    assert sorted(path.name for path in (tmp_path / "context").rglob("*.whl")) == [
        "hailo_dataflow_compiler-3.33.1-py3-none-linux_x86_64.whl",
        later.name,
    ]


def test_a_source_only_dependency_is_explained_and_the_lock_is_kept(project):
    sdk = add_wheel(project.root, requires=["graphs==1.0"])
    (project.root / "vendor/graphs-1.0.tar.gz").touch()
    before = pins(project, "requirements.txt")
    with pytest.raises(UserError, match="pip wheel --no-deps --wheel-dir vendor graphs"):
        lock(project.root, project.root / sdk["wheel"])
    assert pins(project, "requirements.txt") == before


def test_the_two_toolchains_are_built_alike():
    for file in ("Dockerfile", "system.txt"):
        assert (REPOSITORY / "docker/hailo8" / file).read_text() == (REPOSITORY / "docker/hailo10" / file).read_text()
