"""The manual is true to the schemas, and its links lead somewhere."""

import re
import runpy

from conftest import PROJECT


def test_the_reference_is_current():
    for path, text in runpy.run_path(PROJECT / "scripts/reference.py")["pages"]().items():
        assert path.read_text() == text, "run scripts/reference.py"


def test_every_link_has_its_file_and_its_heading():
    def headings(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in [PROJECT / "README.md", *(PROJECT / "docs").rglob("*.md")]:
        for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (heading and heading not in headings(target)):
                broken.append(f"{page.name}: {file}#{heading}")
    assert broken == []
