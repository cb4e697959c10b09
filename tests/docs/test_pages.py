import re

import pytest

from stages.config.document import Document
from stages.config.params import validate
from stages.tools.schema.reference import reference
from tests.support.project import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_readmes_params_are_valid(tmp_path):
    (tmp_path / "params.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1])
    assert len(list(validate(Document.read(tmp_path / "params.yaml")).targets.items())) == 4


def test_the_params_reference_is_current():
    assert (REPOSITORY / "docs/params.md").read_text() == reference(), "run `make docs`"
