"""Commands that call DVC as a library check params.yaml first, since DVC's reader has no limits."""

import pytest

from tests.host.team import command

ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))


@pytest.mark.pipeline
@pytest.mark.parametrize(
    "text, message",
    [("models: " + "[" * 2000 + "]" * 2000, "nested more than"), (ALIASES, "expands to more than")],
    ids=["nesting", "aliases"],
)
@pytest.mark.usefixtures("in_process")
def test_build_refuses_params_past_the_limits(built, text, message):
    built.write_params(text)
    said = command(built.root, "build", status=1)
    assert message in said and len(said) < 300
