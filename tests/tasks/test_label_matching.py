"""Matching labels to images takes work in proportion to their number."""

import cProfile
import pstats
from contextlib import suppress

import pytest

from stages.lib.declare.errors import UserError
from stages.lib.labels.matching import match_names


def calls_to_match(classes, root, folder):
    samples = [{"path": f"{root}/c{number}/{index}.jpg"} for number in range(classes) for index in range(3)]
    names = [f"{folder}{number}/{index}.jpg" for number in range(classes) for index in range(3)]
    with cProfile.Profile() as profile, suppress(UserError):
        assert match_names(names, root, root, samples) == {index: [index] for index in range(len(names))}
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("folder", ["c", "val/C", "other"])
@pytest.mark.parametrize("is_folder", [True, False])
def test_class_folders_may_share_their_file_names(tmp_path, folder, is_folder):
    root = tmp_path / "val"
    if is_folder:
        root.mkdir()
    assert calls_to_match(60, root, folder) < 2.2 * calls_to_match(30, root, folder)
