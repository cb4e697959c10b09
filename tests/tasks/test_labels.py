import contextlib
import csv
import io
import json
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import make_task
from stages.lib.labels import coco, common, table
from stages.lib.labels.attaching import attach_labels
from stages.lib.samples.ignored import Ignored
from tests.support.project import REPOSITORY

NAMES = ("a.jpg", "café b.PNG")


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def attach(labels, files, names=NAMES, hidden=(), **task):
    """The labels of the images `names`, 200 x 100 pixels, in data/val."""
    for path, content in {**files, **{f"data/val/{name}": "" for name in names}}.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    samples = [{"path": f"data/val/{name}", "width": 200, "height": 100} for name in names]
    task.setdefault("type", "classification" if labels.endswith((".csv", "folders")) else "detection")
    summary = attach_labels(labels, make_task(task), Path("data/val"), samples, Ignored(hidden))
    return [sample.get(summary["key"]) for sample in samples], summary


def from_csv(text, **options):
    return attach("data/l.csv", {"data/l.csv": text}, **options)[0]


def document(**changes):
    return {
        "images": [
            {"id": 5, "file_name": "a.jpg", "width": 200, "height": 100},
            {"id": 6, "file_name": "café b.PNG"},
            {"id": 7, "file_name": "elsewhere.jpg", "width": 1, "height": 1},
        ],
        "annotations": [{"id": 1, "image_id": 5, "category_id": 90, "bbox": [50, 25, 100, 50]} | changes],
        "categories": [{"id": 90, "name": "owl"}, {"id": 3, "name": "cat"}],
    }


def from_coco(value):
    return attach("data/l.json", {"data/l.json": value if isinstance(value, str | bytes) else json.dumps(value)})[0]


def from_yolo(text):
    return attach("data/l", {"data/l/a.txt": text})[0]


BOXES = [[[50, 25, 150, 75, 1, 0]], []]


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,3\ncafé b.PNG,12\n",
        "file,class_index,wnid\na.jpg,3,7\ncafé b.PNG,12,8\nother.jpg,x,9",
        "\ufefffile,class\r\na.jpg,3\r\n\r\n,\r\ncafé b.PNG,12\r\n",
        "file\tclass\na.jpg\t3\ncafé b.PNG\t12\n".encode("utf-16"),
        "sep=;\nMy labels, 2024\n\nfile;class\na.jpg;3,0\ncafé b.PNG;12,0\n",
        "a.jpg;3,00\ncafé b.PNG;12,00\n",
        "a.jpg 3\ncafé b.PNG  12\n",
        '"a.jpg", "3"\n "café b.PNG" , 12.0 \n',
        "A.JPG,3\nCAFÉ B.png,12\n",
        unicodedata.normalize("NFD", "a.jpg,3\ncafé b.PNG,12\n"),
        "C:\\set\\a.jpg,3\nC:\\set\\café b.PNG,12\n",
        "train\\a.jpg,9\nval\\a.jpg,3\n./val/café b.PNG,12\n",
        "a,3\ncafé b,1.2e+01\n",
        "a.jpg,3E+00\ncafé\N{NO-BREAK SPACE}b.PNG,12",
        "a.jpg\t3\ncafé b.PNG 12\n",
        "a.jpg,\N{FULLWIDTH DIGIT THREE}\ncafé b.PNG,12\n",
        "3,a.jpg\n12,café b.PNG\n",
        ",File,Width,Class Index\n0,a.jpg,200,3\n1,café b.PNG,200,12\n",
        "file,class,class_id\na.jpg,cat,3\ncafé b.PNG,dog,12\na.jpg,cat,3\n",
    ],
)
def test_csv_as_people_save_it(text):
    assert from_csv(text) == [3, 12]


@pytest.mark.parametrize(
    ("text", "task", "said"),
    [
        ("image,fold,category_id\na.jpg,4,1\ncafé b.PNG,3,0", {}, "column 3 ('category_id')"),
        ("image,fold,kind\na.jpg,4,1\ncafé b.PNG,3,0", {"label_column": "Kind"}, "column 3 ('kind')"),
        ("a.jpg,4,1\ncafé b.PNG,3,0", {"label_column": 3}, "column 3"),
        ("image,digit,split\na.jpg,1,val\ncafé b.PNG,0,val", {}, "column 2 ('digit')"),
        ("filename, cat, dog, owl\na.jpg, 0, 1, 0\ncafé b.PNG, 1, 0, 0", {}, "3 one-hot columns"),
        ("name,dog,cat\na.jpg,1.0,0.0\ncafé b.PNG,0.0,1.0", {"classes": ["cat", "dog"]}, "2 one-hot columns"),
        ("file,label\nother.jpg,ant\na.jpg,Bee\ncafé b.PNG,ant", {"classes": ["ant", "bee"]}, "column 2"),
        ("x.jpg,owl\na.jpg,dog\ncafé b.PNG,cat", {}, "column 2"),
    ],
)
def test_the_class_column_is_found_and_named(capsys, text, task, said):
    assert from_csv(text, **task) == [1, 0]
    assert f"the labels are in {said}" in capsys.readouterr().err


@pytest.mark.parametrize("row", ["{0}.png,{1}", "{0},{1}", "{1},{0}", "{1},{0}.png"])
def test_classes_are_not_taken_for_the_names_of_numbered_images(row):
    text = "\n".join(row.format(number, (number + 1) % 3) for number in range(30))
    assert from_csv(text, names=("0.png", "1.png", "2.png")) == [1, 2, 0]


def test_csv_names_its_classes():
    _, summary = attach("data/l.csv", {"data/l.csv": "file,label,name\na.jpg,3,cat\nother.jpg,4,dog\n"})
    assert (summary["names"], summary["labelled"]) == ({"3": "cat", "4": "dog"}, 1)


def test_a_title_with_spaces_does_not_split_the_class_names_of_a_tsv():
    text = "# Exported on Monday\nimage\tclass\na.jpg\tcat\ncafé b.PNG\tbarn owl\n"
    labels, summary = attach("data/l.csv", {"data/l.csv": text})
    assert (labels, summary["names"]) == ([1, 0], {"0": "barn owl", "1": "cat"})


def test_a_label_is_not_borrowed_from_another_folder():
    assert from_csv("cats/1.jpg,0\n", names=("cats/1.jpg", "dogs/1.jpg")) == [0, None]
    assert from_csv("val/a.jpg,0\ntrain/b.jpg,1\n", names=("a.jpg", "b.jpg")) == [0, None]
    assert from_csv("A.jpg,0\na.jpg,1\n", names=("a.jpg", "A.jpg")) == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x.jpg,1\n", r"No image of the holdout matches a name in data/l.csv. It names 'x.jpg'; .* data/val/a.jpg"),
        ("", "No image of the holdout matches"),
        ("file,class\n\na.jpg,3x\ncafé b.PNG,1", r"l.csv:3: expected a class index in column 2 .'class'., not '3x'"),
        ("image,fold,species_id\na.jpg,0,3", r"column 2 .'fold'., column 3 .* Set `task.label_column`"),
        ("a.jpg,0,3\ncafé b.PNG,1,4", "could be in column 2, column 3"),
        ("image,label,target\na.jpg,0,3", "could be in column 2"),
        ("image,fold,species\na.jpg,0,cat\ncafé b.PNG,0,dog", "could be in column 2"),
        ("image,cat,dog\na.jpg,1,1\ncafé b.PNG,0,1", "could be in column 2"),
        ("a.jpg,1.5\n", "expected a class index"),
        ("a.jpg;1.000\n", "expected a class index"),
        ("a.jpg\n", "expected a class index"),
        ("a.jpg,-1\n", "l.csv:1: class -1 is out of range"),
        ("a.jpg,1\na.jpg,2\n", "lines 1 and 2 give data/val/a.jpg different classes"),
        (b"caf\xe9.jpg,1\n", "not UTF-8"),
        ('{"a.jpg": 1}', "looks like JSON"),
    ],
)
def test_a_bad_csv_is_named(text, message):
    with pytest.raises(UserError, match=message):
        from_csv(text)


def test_a_name_that_fits_two_images_is_refused():
    with pytest.raises(UserError, match=r"could be data/val/cats/1\.jpg or data/val/dogs/1\.jpg"):
        from_csv("1.jpg,0\n", names=("cats/1.jpg", "dogs/1.jpg"))


def test_folders_count_in_sorted_order_or_by_their_numbers():
    litter = {"data/val/.cache/x": "", "data/val/__MACOSX/x": "", "data/val/bee/unpicked.jpg": ""}
    labels, summary = attach("folders", litter, names=("dog/deep/1.jpg", "ant/1.jpg"))
    assert (labels, summary["names"]) == ([2, 0], {"0": "ant", "1": "bee", "2": "dog"})


def test_classes_are_numbered_as_a_clone_would_number_them(capsys):
    options = {"names": ("dog/1.jpg", "ant/1.jpg"), "hidden": ["data/val/bee"]}
    assert attach("folders", {"data/val/bee/1.jpg": ""}, **options)[0] == [1, 0]
    assert "empty" not in capsys.readouterr().err
    Path("data/val/cat").mkdir()
    assert attach("folders", {}, **options)[0] == [2, 0]
    assert "empty class folders: cat." in capsys.readouterr().err


def test_labels_that_dvc_ignores_are_not_read():
    files = {"data/l/a.txt": "0 .5 .5 .5 .5", "data/l/old/a.txt": "1 .5 .5 .5 .5"}
    [[box]], _ = attach("data/l", files, names=("a.jpg",), hidden=["data/l/a.txt"])
    assert box[4] == 1
    with pytest.raises(UserError, match=r"data/l is hidden by \.dvcignore"):
        attach("data/l", files, hidden=["data/l"])


def test_numbered_folders_are_those_classes():
    assert attach("folders", {}, names=("10/1.jpg", "2/1.jpg"))[0] == [10, 2]


@pytest.mark.parametrize("names", [("a.jpg",), ("images/a.jpg",)])
def test_folders_needs_folders(names):
    with pytest.raises(UserError, match="needs one subfolder for each class"):
        attach("folders", {}, names=names)


def test_coco_as_people_save_it():
    text = json.dumps(document(), indent=1, ensure_ascii=False)
    assert from_coco(text) == BOXES
    assert from_coco("\ufeff" + text.replace("\n", "\r\n").replace("a.jpg", "images\\\\A.JPG")) == BOXES
    assert from_coco(document(image_id="5", category_id="90", bbox=["50", 25.0, 100, 50])) == BOXES
    assert from_coco(document(image_id=5.0, category_id=90.0, iscrowd=False)) == BOXES


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (document(bbox=[0.25, 0.25, 0.5, 0.5]), "other units, probably normalised"),
        (document(bbox=[120, 60, 190, 95]), "other units, or are corners"),
        (document(bbox=[1, 2, 3]), r"annotation 1 of data/val/a.jpg needs a `bbox`"),
        (document(bbox=[1, 2, -3, float("nan")]), "needs a `bbox`"),
        (document(category_id=4), "category_id 4, out of the range"),
        (document(image_id=7), "no box on any of the 2 holdout images"),
        (document() | {"images": [{"id": 5, "file_name": "a.jpg", "width": 400, "height": 200}]}, "Was it resized"),
        (document() | {"images": [{"id": 5, "file_name": "a.jpg", "width": 100, "height": 200}]}, "preprocess.exif"),
        (document() | {"images": [{"id": 5, "file_name": "z.jpg"}]}, "No image of the holdout matches"),
        (document() | {"images": [{"id": 5, "file_name": "a.jpg"}] * 2}, "share an `id`"),
        ([], "is not COCO JSON"),
        ('{"images":\n[,', r"l.json:2: this is not valid JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="nesting"),
    ],
)
def test_bad_coco_is_named(value, message):
    with pytest.raises(UserError, match=message):
        from_coco(value)


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.5 0.5 0.5",
        "\ufeff\r\n1.0\t5e-1  .5 .5 .5 \r\n\r\n",
        "1 0,5 0,5 0,5 0,5",
        "1,0.5,0.5,0.5,0.5",
        "1;0,5;0,5;0,5;0,5",
    ],
)
def test_yolo_as_people_save_it(text):
    assert from_yolo(text) == BOXES


def test_yolo_finds_the_holdouts_subfolder_and_class_names():
    files = {
        "data/l/train/a.txt": "0 .1 .1 .1 .1",
        "data/l/val/A.TXT": "1 .5 .5 .5 .5",
        "data/l/classes.txt": "cat\nowl\n",
    }
    labels, summary = attach("data/l", files)
    assert (labels, summary["names"]) == (BOXES, {"0": "cat", "1": "owl"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n1 100 50 100 50", r"a.txt:2: this box is in other units"),
        ("1 .1 .2 .5 .6\n" * 3, "3 of 3 boxes hang out of their image, .* probably from a corner"),
        ("cat .5 .5 .5 .5", "expected five numbers"),
        ("1 .5 .5 .2 .2 .9", "neither a box, a polygon"),
        ("1 nan .5 .5 .5", "expected five numbers"),
        ("-1 .5 .5 .5 .5", "out of range"),
    ],
)
def test_bad_yolo_is_named(text, message):
    with pytest.raises(UserError, match=message):
        from_yolo(text)


def test_yolo_files_for_other_images_are_not_taken_for_empty_scenes():
    with pytest.raises(UserError, match="No image of the holdout matches"):
        attach("data/l", {"data/l/z.txt": "1 .5 .5 .5 .5"})


def test_labels_for_another_task_are_refused():
    with pytest.raises(UserError, match="the task `detection` takes a COCO JSON file or a folder of YOLO"):
        attach("data/l.csv", {"data/l.csv": "a.jpg,1"}, type="detection")


CAPPED = """
import resource, sys
from pathlib import Path
from stages.lib.declare.errors import UserError
from stages.lib.declare.task import make_task
from stages.lib.labels.attaching import attach_labels
resource.setrlimit(resource.RLIMIT_DATA, (100 << 20, 100 << 20))
samples = [{"path": "data/val/a.jpg", "width": 200, "height": 100}]
try:
    attach_labels(sys.argv[1], make_task({"type": sys.argv[2]}), Path("data/val"), samples)
    print(samples[0].get("label", samples[0].get("boxes")))
except UserError as error:
    print(error)
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")


def in_100_mb(labels):
    command = [sys.executable, "-c", CAPPED, labels, "classification" if labels.endswith(".csv") else "detection"]
    return subprocess.check_output(command, env={"PYTHONPATH": str(REPOSITORY)}, text=True).strip()


@linux
@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("l.csv", table.MAX_BYTES),
        ("l.json", coco.MAX_BYTES),
        ("l/a.txt", common.MAX_BYTES),
        ("l/classes.txt", common.MAX_BYTES),
    ],
)
def test_a_file_past_the_limit_is_refused_unread(name, limit):
    attach("l", {"l/a.txt": "1 .5 .5 .5 .5"})
    with Path(name).open("wb") as sparse:
        sparse.truncate(limit + 1)
    assert f"{name} holds {limit + 1:,} bytes, and the limit is {limit:,}" in in_100_mb(Path(name).parts[0])


@linux
def test_what_is_not_needed_is_not_kept():
    """Either file has 20 MB, and would not fit as Python objects."""
    Path("l.csv").write_text(f"other.jpg,1,{'x' * 1000}\n" * 20_000 + "a.jpg,3")
    assert in_100_mb("l.csv") == "3"
    outlined = json.dumps({"image_id": 7, "segmentation": [[0.5] * 1000]})
    Path("l.json").write_text(
        json.dumps(document()).replace('"annotations": [', '"annotations": [' + f"{outlined}," * 4000)
    )
    assert in_100_mb("l.json") == "[[50.0, 25.0, 150.0, 75.0, 1, 0]]"


WORDS = [
    *NAMES,
    "a",
    "val/",
    "file",
    "class",
    "name",
    "1",
    "0.5",
    "-2",
    "1e9",
    "1e999",
    "nan",
    "٣",
    *',;\t |"\n\r\\.#\0',
]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=20).map("".join) | st.binary(max_size=30)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*WORDS, 10**400])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.just("id"), inner))


@st.composite
def damaged_documents(draw):
    whole = document()
    for _ in range(draw(st.integers(1, 2))):
        owner = draw(st.sampled_from([whole, *(rows[0] for rows in document().values())]))
        key = draw(st.sampled_from(sorted(owner)))
        section = next((name for name, rows in document().items() if rows[0] == owner), None)
        value = draw(VALUES)
        if section is None:
            whole[key] = value
        else:
            whole[section] = [{k: v for k, v in (owner | {key: value}).items() if v is not None}]
    return whole


@settings(max_examples=250)
@given(st.tuples(st.sampled_from([from_csv, from_yolo]), TEXTS) | st.tuples(st.just(from_coco), damaged_documents()))
def test_any_file_gives_labels_or_a_users_error(case):
    read, content = case
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.suppress(UserError):
        labels = read(content)
        assert len(labels) == len(NAMES)
        json.dumps(labels, allow_nan=False)


STEMS = st.text("ab9é猫 ,;'-_(", min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(max_examples=150)
@given(
    truth=st.dictionaries(STEMS.map("{}.jpg".format), st.integers(0, 2000), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    opening=st.sampled_from([[], [["File", "Label", "width"]], [["Labels of 2024"], [], ["path", "class id", "n"]]]),
    extra=st.sampled_from([[], ["train"], ["a, b; 1"]]),
    folder=st.sampled_from(["", "val/", "D:\\val\\"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_dialect_of_csv_gives_the_labels_written(
    truth, delimiter, quoting, ending, opening, extra, folder, encoding
):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writerows([*opening, *([folder + name, label, *extra] for name, label in truth.items())])
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        assert from_csv(text.getvalue().encode(encoding), names=list(truth)) == list(truth.values())
