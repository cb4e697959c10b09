"""A device's record: what is taken in, and how gates and warnings treat it."""

import json
from contextlib import chdir

import pytest

from edgekiln.errors import UserError as HostError
from edgekiln.measure.measuring import parse_result, write_record
from edgekiln.review.tables import device_rows
from stages.lib.declare.errors import UserError
from stages.verdict.__main__ import review
from stages.verdict.base import Base
from stages.verdict.settings import VerdictSettings
from tests.report.test_gates import configure
from tests.support.scripted import write

TIMED = {
    **{"latency_ms": 30.0, "latency_p10_ms": 29.0, "latency_p90_ms": 33.0, "float_latency_ms": 60.0, "speedup": 2.0},
    **{"runs": 100, "threads": 4, "check_passed": True, "check_sqnr_db": 40.0},
    **{"device": "Pi", "system": "Linux", "runtime": "onnxruntime 1", "artifact_id": "a1"},
}
BUILT = {"top1": 80.0, "float_top1": 80.0, "artifact_id": "a1", "scoring_id": "s1"}
RESULT = {"format": 1, "name": "t", **TIMED}
GATES = {"pi5.latency_ms": {"max": 40}, "pi5.top1": {"max_drop": 1}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not JSON"),
        ("[" * 60000, "not JSON"),
        ("[1]", "not a result"),
        (json.dumps(RESULT | {"latency_ms": float("nan")}), "latency_ms"),
        (json.dumps(RESULT | {"latency_ms": -1}), "latency_ms"),
        *((json.dumps(RESULT | {key: 10**400}), key) for key in ("peak_memory_bytes", "runs", "speedup")),
        (json.dumps(RESULT | {"latency_ms": 1e-320}), "latency_ms"),
        *((json.dumps(RESULT | {"device": text}), "device") for text in ("\ud800", "\x1b[2J")),
        (json.dumps(RESULT | {"check_passed": "no"}), "check_passed"),
        (json.dumps(RESULT | {"name": "other"}), "for the target 'other'"),
        (json.dumps(RESULT | {"artifact_id": "a0"}), "another build of t"),
    ],
    ids=range(14),
)
def test_a_result_that_does_not_fit_is_refused(content, message):
    assert parse_result(json.dumps(RESULT).encode(), "r.json", "t", "a1") == TIMED
    with pytest.raises(HostError, match=rf"r\.json .*{message}"):
        parse_result(content.encode(), "r.json", "t", "a1")


PI = TIMED | {"device": "Raspberry Pi 5 Model B Rev 1.0", "system": "Linux aarch64, Python 3.11.2"}


@pytest.mark.parametrize(
    ("label", "name", "other"),
    [
        ("pi5", "t", {"device": "Apple M2"}),
        ("pi5", "another-target", {"device": "Raspberry Pi 4 Model B Rev 1.0"}),
        ("PI5", "t", {"system": "Linux armv7l, Python 3.11.2"}),
        ("pi5", "t", {"processor": "0x41:0xd0c"}),
    ],
)
def test_other_hardware_is_refused_under_a_label(tmp_path, label, name, other):
    failing = PI | {"check_passed": False, "processor": "0x41:0xd0b"}
    path = tmp_path / write_record(tmp_path, "pi5", "t", failing)
    with pytest.raises(HostError, match=r"stands for Raspberry Pi 5 .* delete metrics/devices/pi5 first"):
        write_record(tmp_path, label, name, PI | other)
    assert [json.loads(file.read_text()) for file in tmp_path.rglob("*.json")] == [failing]
    path.unlink()
    write_record(tmp_path, label, name, PI | other)


def test_the_same_hardware_keeps_its_scores_until_the_artifact_or_the_runtime_changes(tmp_path):
    def recorded(record):
        return json.loads((tmp_path / write_record(tmp_path, "pi5", "t", record)).read_text())

    updated = PI | {"device": "Raspberry Pi 5 Model B Rev 1.1", "system": "Linux aarch64, Python 3.13.5", "runs": 5}
    for change in ({"artifact_id": "a2"}, {"runtime": "onnxruntime 2"}):
        recorded(PI | BUILT | {"top1": 10.0, "peak_memory_bytes": 1})
        assert recorded(updated) == updated | BUILT | {"top1": 10.0}
        assert recorded(updated | change) == updated | change


def reviewed(project, record, gates=GATES, base=None):
    configure(project, {"int8": gates})
    project.run_stages()
    write(project, "metrics/int8.json", json.dumps(BUILT))
    if record:
        write(project, "metrics/devices/pi5/int8.json", json.dumps(record))
    settings = VerdictSettings.from_json(project.read_json("build/config/report.json")["settings"])
    with chdir(project.root):
        return review(settings, {}, {"int8": base} if base else {})


@pytest.mark.parametrize(
    ("record", "passed", "notices", "shown"),
    [
        (None, [False, False], [], None),
        (TIMED, [True, False], [], "pass"),
        (TIMED | BUILT, [True, True], [], "pass"),
        (TIMED | BUILT | {"latency_ms": 90.0, "speedup": 0.67}, [False, True], ["device_slow"], "pass"),
        (TIMED | BUILT | {"top1": 70.0}, [True, False], ["device_differs"], "pass"),
        (TIMED | BUILT | {"check_passed": False}, [False, False], ["device_differs"], "FAIL"),
        (TIMED | BUILT | {"scoring_id": "s0"}, [True, False], ["device_stale"], "pass"),
        (TIMED | BUILT | {"artifact_id": "a0"}, [False, False], ["device_stale"], "STALE"),
    ],
)
def test_a_gate_passes_only_on_a_current_and_checked_figure(project, record, passed, notices, shown):
    found = reviewed(project, record)
    assert [verdict["passed"] for verdict in found["verdicts"]] == passed
    assert [notice["kind"] for notice in found["notices"] if notice["target"] == "int8"] == notices
    assert [row[-1] for row in device_rows(found["devices"], found["summary"])[1:]] == ([shown] if shown else [])


@pytest.mark.parametrize(
    ("record", "advice"),
    [
        (BUILT | {"via": "ssh"}, "`edgekiln measure int8 --device pi5 --ssh HOST --threads 4 --holdout` again"),
        ({"via": "local", "threads": 1}, "`edgekiln measure int8 --device pi5` again on the Pi"),
        ({"via": "file"}, "`run.py --time --threads 4 --output FILE` on the Pi, then `edgekiln measure int8 --device"),
        ({}, "--ssh HOST --threads 4` again, where HOST is the Pi (or run it there"),
    ],
)
def test_a_stale_record_says_how_it_was_measured(project, record, advice):
    found = reviewed(project, TIMED | record | {"artifact_id": "a0"})
    assert [advice in notice["message"] for notice in found["notices"] if notice["kind"] == "device_stale"] == [True]


def test_a_regression_is_from_the_same_devices_earlier_figure(project):
    base = Base("main", {"latency_ms": 100.0}, devices={"pi5": TIMED | {"latency_ms": 20.0, "threads": 1}})
    [verdict] = reviewed(project, TIMED, {"pi5.latency_ms": {"max_regression": 5}}, base)["verdicts"]
    assert not verdict["passed"] and verdict["note"].startswith("cannot be judged, since at main it was measured on")


@pytest.mark.parametrize(
    ("key", "message"),
    [("pi5.latency", "Did you mean 'latency_ms'"), ("pi5.size_bytes", "on a device"), ("a.b.top1", "LABEL.METRIC")],
)
def test_a_gate_that_no_device_could_meet_is_a_mistake(project, key, message):
    with pytest.raises(UserError, match=message):
        reviewed(project, None, {key: {"max": 1}})
