"""The manual's `sh` and `python` examples run, in the demo's directory, and its links resolve."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.demo import demo_directory  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text("utf-8") for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
EXAMPLE_PATTERN = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.xdist_group("demo")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE_PATTERN.search(PAGES[page])], ids=lambda page: page.name
)
def test_examples_run(page, demo_directory, run_cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(demo_directory, tmp_path / "demo"))
    monkeypatch.setenv("DYKO_CACHE", str(demo_directory.parent / "cache"))
    namespace = {}
    for language, code in EXAMPLE_PATTERN.findall(PAGES[page]):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            result = run_cli(*arguments)
            assert (program, result.exit_code) == ("dyko", 0), f"{line}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target.resolve()], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
