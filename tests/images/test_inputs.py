"""Models with several image inputs, and with a fourth channel, from params.yaml to the scores."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import Preprocess
from stages.lib.samples.decode import decode_image
from stages.lib.samples.preprocessing import fit
from stages.lib.samples.samples import Samples
from stages.lib.step.job import Job
from tests.support.inputs import FOLDERS, add_pairs, four_channels, stereo

RGBA = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)


def set_up(project, model, **settings):
    entry = {"onnx": project.add_model("data/m.onnx", model)} | settings
    project.write_params({"models": {"m": entry}, "quantize": {"q": {"model": "m"}}})


def samples_of(project, which):
    with project.scratch() as scratch:
        return list(Samples.of(Job.load(project.root / "build/config/evaluate/q.json", scratch), which))


def test_each_run_gets_a_true_pair(project):
    set_up(project, stereo(), images=add_pairs(project))
    project.build()

    calibration, holdout = samples_of(project, "calibration"), samples_of(project, "holdout")
    assert (len(calibration), len(holdout)) == (8, 2)
    for sample in (*calibration, *holdout):
        np.testing.assert_allclose(sample.feeds["right"], 1 - sample.feeds["left"], atol=1e-6)
    assert project.metrics("q")["sqnr_db"] > 25
    assert project.read_json("artifacts/q/provenance.json")["preprocess"]["paired_inputs"][0]["input"] == "right"


def test_an_edit_to_the_second_image_changes_the_samples_and_holdout_ids(project):
    set_up(project, stereo(), images=add_pairs(project))

    def ids():
        project.build()
        return project.metrics("q")["holdout_id"], project.read_json("artifacts/q/provenance.json")["samples"]["sha256"]

    before = ids()
    project.add_images(FOLDERS["right"], 10, (8, 8), seed=5)
    assert not set(before) & set(ids())


def test_a_photo_pairs_with_a_gray_map_of_another_suffix_and_size(project):
    add_pairs(project)
    for file in (project.root / FOLDERS["right"]).iterdir():
        Image.open(file).convert("L").save(file.with_suffix(".bmp"))
        file.unlink()
    set_up(project, stereo(right=(1, 1, 4, 4)), images=FOLDERS, preprocess={"color": "bgr"})
    project.build()
    assert samples_of(project, "holdout")[0].feeds["right"].shape == (1, 1, 4, 4)


def test_lists_pair_and_labels_describe_the_first_input(project):
    add_pairs(project)
    for name in FOLDERS:
        (project.root / f"data/{name}.txt").write_text("".join(f"{name}/{i:04}.png\n" for i in range(4)))
    holdout = {"right": "data/right.txt", "left": "data/left.txt"}
    set_up(project, stereo(), images=FOLDERS, holdout=holdout)
    project.run_stages("plan@m")
    for entry in project.read_json("build/models/m/plan/holdout.json")["samples"]:
        assert entry["paired"]["right"]["path"] == entry["path"].replace("data/left/", "data/right/") != entry["path"]
        assert entry["calibrated_on"]


def test_a_function_gets_the_images_by_input_name(project):
    code = "def feed(images):\n    return {k: v.transpose(2, 0, 1) / 2 for k, v in images.items()}\n"
    (project.root / "data/feed.py").write_text(code)
    set_up(project, stereo(), images=add_pairs(project), preprocess={"function": "data/feed.py:feed"})
    project.build()
    feeds = samples_of(project, "holdout")[0].feeds
    np.testing.assert_array_equal(feeds["left"] + feeds["right"], 127.5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [("missing", "no file of the same name.*left/0003"), ("empty", "right/0003.png: it is empty")],
)
def test_a_file_with_no_usable_partner_is_refused_or_skipped(project, damage, message):
    add_pairs(project)
    file = project.root / "data/right/0003.png"
    file.unlink() if damage == "missing" else file.write_bytes(b"")
    set_up(project, stereo(), images=FOLDERS, holdout=FOLDERS)
    with pytest.raises(UserError, match=message):
        project.run_stages("plan@m")
    set_up(project, stereo(), images=FOLDERS, holdout=FOLDERS, bad_images="skip")
    project.run_stages("plan@m")
    assert len(project.read_json("build/models/m/plan/holdout.json")["samples"]) == 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"images": "data/left"}, r"a folder for each: `\{left: FOLDER, right: FOLDER\}`"),
        ({"images": {"left": "data/left", "rigth": "data/right"}}, "no input 'rigth'. Did you mean 'right'"),
        ({"images": {"left": "data/left", "right": "data/rihgt"}}, "images.right.*data/rihgt"),
        ({"images": {"left": "data/left", "right": "elsewhere"}}, "not under data/"),
        ({"images": {"left": "data/left"}}, "a folder for each"),
        ({"images": FOLDERS, "holdout": {"left": "data/left"}}, "the same inputs as `images`"),
        ({"images": FOLDERS, "holdout": "data/left"}, "a folder for each"),
        ({"images": FOLDERS, "inputs": {"right": 0}}, "also has a folder"),
    ],
)
def test_a_mistake_with_several_inputs_gets_a_message(project, settings, message):
    add_pairs(project)
    set_up(project, stereo(), **settings)
    with pytest.raises(UserError, match=message):
        project.build()


def add_rgba(project, count=5):
    (project.root / "data/images").mkdir()
    for index in range(count):
        Image.fromarray(np.roll(RGBA, index, 0)).save(project.root / f"data/images/{index}.png")
    return "data/images"


@pytest.mark.parametrize(("color", "order"), [("rgba", [0, 1, 2, 3]), ("bgra", [2, 1, 0, 3])])
def test_the_fourth_channel_reaches_the_model(project, color, order):
    set_up(
        project, four_channels(), images=add_rgba(project), preprocess={"color": color, "mean": [0, 0, 0, 9], "std": 1}
    )
    project.build()
    (sample,) = samples_of(project, "holdout")
    expected = np.asarray(Image.open(project.root / sample.name))[..., order] - np.array([0, 0, 0, 9])
    np.testing.assert_array_equal(sample.feeds["image"][0], expected)


def test_without_rgba_the_refusal_names_it_and_with_it_a_function_gets_four_channels(project):
    (project.root / "data/feed.py").write_text("def feed(image):\n    assert image.shape[2] == 4\n    return image\n")
    images, function = add_rgba(project), {"function": "data/feed.py:feed"}
    for preprocess in ({}, function):
        set_up(project, four_channels(), images=images, preprocess=preprocess)
        with pytest.raises(UserError, match=r"set `preprocess\.color: rgba`"):
            project.build()
    set_up(project, four_channels(), images=images, preprocess=function | {"color": "rgba"})
    project.build()


def test_images_with_no_fourth_channel_are_called_out(project, capsys):
    set_up(project, four_channels(), images=project.add_images("data/images", 5), preprocess={"color": "rgba"})
    project.run_stages("plan@m")
    assert "4 of 4 calibration images have nothing in a fourth channel" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGBA", "PNG", {}),
        ("RGBA", "TIFF", {}),
        ("RGBX", "TIFF", {}),
        ("RGBA", "WEBP", {"lossless": True, "exact": True}),
    ],
)
def test_each_format_gives_its_fourth_channel_as_stored(mode, format, options):
    content = io.BytesIO()
    Image.frombytes(mode, (8, 8), RGBA.tobytes()).save(content, format, **options)
    np.testing.assert_array_equal(decode_image(content.getvalue(), alpha=True), RGBA)


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_a_sixteen_bit_fourth_channel_is_scaled(suffix):
    content = cv2.imencode(suffix, RGBA[..., [2, 1, 0, 3]].astype(np.uint16) * 257)[1].tobytes()
    np.testing.assert_array_equal(decode_image(content, alpha=True), RGBA)


@pytest.mark.parametrize("interpolation", ["linear", "pil-bicubic"])
def test_resizing_does_not_weight_the_colours_by_the_fourth_channel(interpolation):
    preprocess = Preprocess(resize="letterbox", interpolation=interpolation)
    with_fourth, without = (fit(np.array(image), (5, 7), preprocess)[0] for image in (RGBA, RGBA[..., :3]))
    np.testing.assert_array_equal(with_fourth[..., :3], without)
