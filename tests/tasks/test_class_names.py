"""Classes are matched by name in every format, and labels that would be scored wrongly stop the build."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.lib.declare.errors import UserError
from tests.tasks.test_labels import attach, from_csv, in_a_project  # noqa: F401

IMAGES = ("a.jpg", "b.jpg", "c.jpg")


def labelme(name, **shape):
    return {"label": name, "points": [[150, 75], [50, 25]], "shape_type": "rectangle"} | shape


def write_boxes(format, names):
    """Image i has one object of `names[i]`. Gives the setting and the files, whose own list is in sorted order."""
    own, stems = sorted(names), [name[0] for name in IMAGES]
    if format == "coco":
        document = {
            "images": [{"id": index, "file_name": name} for index, name in enumerate(IMAGES)],
            "categories": [{"id": index + 1, "name": name} for index, name in enumerate(own)],
            "annotations": [
                {"image_id": index, "category_id": own.index(name) + 1, "bbox": [50, 25, 100, 50]}
                for index, name in enumerate(names)
            ],
        }
        return "data/l.json", {"data/l.json": json.dumps(document)}
    box = "<bndbox><xmin>50</xmin><ymin>25</ymin><xmax>150</xmax><ymax>75</ymax></bndbox>"
    suffix, text = {
        "yolo": ("txt", lambda name: f"{own.index(name)} .5 .5 .5 .5"),
        "voc": ("xml", lambda name: f"<annotation><object><name>{name}</name>{box}</object></annotation>"),
        "labelme": ("json", lambda name: json.dumps({"shapes": [labelme(name)]})),
    }[format]
    files = {f"data/{format}/{stem}.{suffix}": text(name) for stem, name in zip(stems, names, strict=True)}
    return f"data/{format}", files | ({"data/yolo/classes.txt": "\n".join(own)} if format == "yolo" else {})


def classes_of(format, names, /, **task):
    if format == "csv":
        return from_csv("".join(f"{a},{b}\n" for a, b in zip(IMAGES, names, strict=True)), names=IMAGES, **task)
    if format == "folders":
        return attach("folders", {}, [f"{name}/{image}" for name, image in zip(names, IMAGES, strict=True)], **task)[0]
    return [boxes[0][4] for boxes in attach(*write_boxes(format, names), IMAGES, **task)[0]]


FORMATS = ("coco", "yolo", "voc", "labelme", "csv", "folders")


@pytest.mark.parametrize("format", FORMATS)
@given(classes=st.permutations(["person", "Car", "fire truck", "owl"]))
def test_the_models_order_counts_whatever_the_labels_order_is(format, classes):
    expected = [classes.index(name) for name in ("person", "Car", "fire truck")]
    assert classes_of(format, ["person", "car", "Fire_truck"], classes=classes) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_names_that_do_not_match_stop_with_both_lists_unless_the_order_is_said_to_count(format):
    labelled, classes = ["auto", "lorry", "person"], ["car", "truck", "person"]
    with pytest.raises(UserError, match=r"(?s)model's classes: 'car', 'truck'.*labels' classes: 'auto', 'lorry'"):
        classes_of(format, labelled, classes=classes)
    assert classes_of(format, labelled, classes=classes, match_classes="order") == [0, 1, 2]


@pytest.mark.parametrize("format", ["folders", "csv", "voc", "labelme", "coco"])
def test_names_that_are_numbers_are_names(format):
    assert classes_of(format, ["1", "10", "2"], classes=["0", "1", "10", "11", "2"]) == [1, 2, 4]


@pytest.mark.parametrize("format", FORMATS)
def test_a_capital_letter_is_another_class(format):
    assert classes_of(format, ["a", "A", "b"], classes=["b", "A", "a"]) == [2, 1, 0]
    assert len(set(classes_of(format, ["a", "A", "b"]))) == 3


@pytest.mark.parametrize("format", ["yolo", "voc", "labelme", "coco"])
def test_a_background_that_comes_first_shifts_the_classes(format):
    names = ["cat", "dog", "owl"]
    assert classes_of(format, names, format="ssd") == [1, 2, 3]
    assert classes_of(format, names, format="ssd", classes=["owl", "dog", "cat"]) == [3, 2, 1]
    assert classes_of(format, names, format="yolov8", classes=["__background__", "owl", "dog", "cat"]) == [3, 2, 1]


@pytest.mark.parametrize("missing", ["#N/A", "#REF!", "nan"])
def test_a_spreadsheets_missing_value_is_no_class(missing):
    with pytest.raises(UserError, match=r"l\.csv:2: the class is missing"):
        classes_of("csv", ["cat", missing, "dog"])


def test_a_blank_line_between_names_is_refused_and_one_at_the_end_is_not():
    labels, files = write_boxes("yolo", ["cat", "dog", "owl"])
    with pytest.raises(UserError, match=r"classes\.txt:2"):
        attach(labels, files | {"data/yolo/classes.txt": "cat\n\ndog\nowl\n"}, IMAGES)
    summary = attach(labels, files | {"data/yolo/classes.txt": "\ufeffcat\r\ndog\r\nowl\r\n\r\n"}, IMAGES)[1]
    assert list(summary["names"].values()) == ["cat", "dog", "owl"]


def test_an_annotation_of_an_unknown_image_is_refused():
    labels, files = write_boxes("coco", ["cat", "dog", "owl"])
    with pytest.raises(UserError, match="image_id 9, which is not among its `images`"):
        attach(labels, {labels: files[labels].replace('"image_id": 2', '"image_id": 9')}, IMAGES)


def test_objects_that_are_not_scored_are_counted():
    labels, files = write_boxes("coco", ["cat", "dog", "owl"])
    document = json.loads(files[labels])
    for count, scored in ((2, 1), (3, 3)):
        for annotation in document["annotations"][:count]:
            annotation["iscrowd"] = 1
        summary = attach(labels, {labels: json.dumps(document)}, IMAGES)[1]
        assert summary.get("objects", {"scored": 3})["scored"] == scored


def test_a_quotation_mark_in_a_file_with_tabs_swallows_no_row():
    samples = attach("data/l.tsv", {"data/l.tsv": 'a.jpg\t"Hi\nb.jpg\tthere\nc.jpg\tyou"\n'}, IMAGES, type="text")[0]
    assert samples == ['"Hi', "there", 'you"']


def shapes(*found, encoding="utf-8", **task):
    text = json.dumps({"version": "5.5", "shapes": found, "imageData": "A" * 99, "imageWidth": 200, "imageHeight": 100})
    return attach("data/val", {"data/val/a.json": text.encode(encoding)}, IMAGES[:1], **task)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_shape_of_labelme_gives_its_box(encoding):
    forms = [
        labelme("cat"),
        labelme("cat", points=[[50, 25], [150, 25], [150, 75], [50, 75]]),
        labelme("cat", points=[[50, 75], [100, 25], [150, 75]], shape_type="polygon"),
        labelme("cat", points=[[50, 75], [100, 25], [150, 75]], shape_type=None),
    ]
    assert shapes(*forms, encoding=encoding)[0] == [[[50, 25, 150, 75, 0, 0]] * 4]
    assert shapes(labelme("cat", points=[[50, 50], [50, 70]], shape_type="circle"))[0] == [[[30, 30, 70, 70, 0, 0]]]


def test_labelmes_groups_are_one_object_and_its_points_are_counted_as_left_out():
    parts = labelme("cat", group_id=1), labelme("cat", group_id=1, points=[[0, 0], [9, 9]])
    [boxes], summary = shapes(*parts, labelme("cat", shape_type="point", points=[[1, 1]]))
    assert boxes == [[0, 0, 150, 75, 0, 0]] and "1 drawn as a point" in summary["objects"]["why"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (labelme("cat", shape_type="rotation"), "oriented boxes"),
        (labelme("cat", points=[[1, "x"], [2, 3]]), "needs `points`"),
        (labelme(None), "the class is missing"),
    ],
)
def test_a_shape_that_cannot_be_scored_is_refused_by_its_file(shape, message):
    with pytest.raises(UserError, match=rf"a\.json: .*{message}"):
        shapes(shape)


def test_a_data_set_that_only_counts_its_classes_is_read():
    files = {"data/data.yaml": "nc: 3\ntrain: train.txt", "data/labels/a.txt": "2 .5 .5 .5 .5"}
    assert attach("data/data.yaml", files, IMAGES[:1])[0] == [[[50, 25, 150, 75, 2, 0]]]


@pytest.mark.parametrize(
    "text",
    [
        "file,cat,dog,sea lion\na.jpg,1,0,1\nb.jpg,0,0,0\nc.jpg,0,1,0\n",
        "file,dog,sea lion,cat\na.jpg,0.0,1.0,1.0\nb.jpg,0.0,0.0,0.0\nc.jpg,1.0,0.0,0.0\n",
        "\ufefffile;cat;dog;sea lion\r\na.jpg;WAHR;FALSCH;WAHR\r\nb.jpg;;FALSCH;\r\nc.jpg;FALSCH;WAHR;FALSCH\r\n",
        ",file,cat,dog,sea lion,split\n0,a.jpg,x,,x,val\n1,b.jpg,,,,val\n2,c.jpg,,x,,val\n",
        "file\tcat\tdog\tsea lion\na.jpg\t1\t-1\t1\nb.jpg\t-1\t-1\t-1\nc.jpg\t-1\t1\t-1\n",
        'file,tags\na.jpg,"cat, sea lion"\nb.jpg,\nc.jpg,dog\n',
        "file,tags\na.jpg,\"['sea lion', 'cat']\"\nb.jpg,[]\nc.jpg,['dog']\n",
        "file,tag\na.jpg,cat\na.jpg,sea lion\nb.jpg,\nc.jpg,dog\n",
        "file,labels\na.jpg,0 2\nb.jpg,\nc.jpg,1\n",
    ],
)
def test_every_form_of_a_table_of_tags_gives_the_same_tags(text):
    assert from_csv(text, names=IMAGES, type="multilabel", classes=["cat", "dog", "sea lion"]) == [[0, 2], [], [1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,cat,dog\na.jpg,#N/A,1\nb.jpg,?,0\nc.jpg,0,1\n", r"l\.csv:2: expected 0 or 1 in column 2"),
        ("file,dog\na.jpg,1\nb.jpg,0\nc.jpg,1\n", "no column for the model's tags 'cat'"),
    ],
)
def test_no_tag_is_dropped_in_silence(text, message):
    with pytest.raises(UserError, match=message):
        from_csv(text, names=IMAGES, type="multilabel", classes=["cat", "dog"])
