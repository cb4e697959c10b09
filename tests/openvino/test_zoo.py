"""Real models."""

import pytest

from tests.support.converted import check_zoo_model
from tests.support.zoo import MODELS

pytestmark = [pytest.mark.pipeline, pytest.mark.zoo, pytest.mark.slow]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_builds_and_keeps_its_score(project, name):
    check_zoo_model(project, "openvino", name)
