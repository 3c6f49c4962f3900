"""The API reference lists every public name."""

import re
from pathlib import Path

import dyko

API_PAGE = Path(__file__).parent.parent / "docs" / "api.md"


def test_every_public_name_has_an_entry():
    documented_names = re.findall(r"^::: .*\.(\w+)$", API_PAGE.read_text("utf-8"), re.MULTILINE)
    assert set(dyko.__all__) - set(documented_names) == set()
