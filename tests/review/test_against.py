"""`check --against`, and the comment that it writes."""

import json

import pytest

from edgekiln.review.markdown import as_text
from tests.review.labelled import IMAGES, add_image, channel_picker, edgekiln


@pytest.mark.pipeline
def test_damaged_weights_fail_against_their_base(labelled):
    assert edgekiln(labelled, "check", "--against", "main")[1].endswith("2 of 2 gates passed.\n")
    labelled.add_model("data/net.onnx", channel_picker((0, 2, 1)))
    status, printed = edgekiln(labelled, "build")
    assert (status, printed.splitlines()[-1]) == (0, "1 of 1 gates passed. 1 more was not judged.")

    status, printed = edgekiln(labelled, "check", "--strict")
    assert (status, "not judged  it needs `edgekiln check --against REV`" in printed) == (0, True)
    status, comment = edgekiln(labelled, "check", "--md", "--against", "main")
    assert (status, comment.splitlines()[0]) == (1, "### edgekiln: 1 of 2 gates failed.")
    assert "| a | top1 | 33.33 | 100 | max_regression 5 | ❌ FAIL | 66.67 worse than main |" in comment
    assert "| b at main | 100 (float 100) |" in comment
    assert "**b**: top1 is clearly worse than at main: 33.33, against 100." in comment
    assert "a: changed since main: weights." in comment


@pytest.mark.pipeline
def test_other_images_and_settings_are_named(labelled):
    add_image(labelled, IMAGES)
    labelled.params["quantize"]["a"]["per_channel"] = False
    labelled.write_params(labelled.params)
    assert edgekiln(labelled, "build", "evaluate@a")[0] == 0
    with (labelled.root / "docker/onnx/requirements.txt").open("a") as lock:
        lock.write("# edited\n")
    printed = edgekiln(labelled, "check", "--against", "HEAD")[1]
    assert (
        "a: changed since HEAD: holdout images or labels, settings, toolchain. Its two rows were scored on diff"
        in printed
    )
    assert "no worse than HEAD, scored on other images" in printed
    assert "scored on different images, so compare scores only within one: a; b." in printed


@pytest.mark.pipeline
def test_metrics_of_format_1_still_compare(labelled):
    old = {"size_bytes": 300, "top1": 80.0, "float_top1": 81.0, "agreement": 99.0}
    (labelled.root / "metrics/a.json").write_text(json.dumps(old))
    labelled.commit()
    labelled.run("git", "checkout", "-q", "HEAD~1", "--", "metrics")
    status, printed = edgekiln(labelled, "check", "a", "--json", "--against", "HEAD")
    review = json.loads(printed)
    assert (status, review["verdicts"][1]["baseline"], review["base"]["a"]["same_images"]) == (0, 80, True)


@pytest.mark.pipeline
def test_an_unknown_revision_is_a_plain_error(labelled, capsys):
    assert edgekiln(labelled, "check", "--against=--help")[0] == 1
    assert "git knows no revision '--help'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("`x` ~~y~~ *z* $a$", r"\`x\` \~\~y\~\~ \*z\* \$a\$"),
        ("_a_ __b__ max_drop", r"\_a\_ \_\_b\_\_ max_drop"),
        ("#12 GH-3 @you", "\\#^12 GH^-3 @^you"),
        ("https://a.example www.b.example :smile:", "https:^//a.example www^.b.example :^smile:"),
        ("deadbeef 2500000 1.5", "dea^dbeef 2500000 1.5"),
        ("![a](b)\n# c", "\\!\\[a\\](b) \\#^ c"),
    ],
)
def test_text_stays_text_in_markdown(text, expected):
    assert as_text(text) == expected.replace("^", "\N{WORD JOINER}")
