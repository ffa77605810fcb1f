"""The project's own rules: the manual is complete and up to date."""

import re
import runpy
from pathlib import Path

from kinsplit.cli.main import cli
from kinsplit.cli.options import make_job

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "pipeline/kinsplit"
DOCS = ROOT / "docs"
SETTINGS = DOCS / "reference/settings.md"
#: These pages name other programs' flags too.
DEPLOYMENT = {DOCS / "guides/deployment/cluster.md", DOCS / "guides/deployment/schedulers.md"}


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    """A page without its blocks of code, where # starts no heading."""
    return re.sub(r"(?ms)^```.*?^```", "", read(page))


def anchors(page):
    """Those that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays within the project."""
    targets = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def test_the_manual_names_every_setting_and_no_other():
    options = [option for command in cli.commands.values() for option in command.params]
    flags = {name for option in options for name in option.opts if name.startswith("--")}
    named = {page: set(re.findall(r"`(--[a-z-]+)", read(page))) for page in DOCS.rglob("*.md")}
    assert named[SETTINGS] == flags
    assert set().union(*(named[page] for page in named.keys() - DEPLOYMENT)) == flags


def test_the_settings_page_matches_the_declarations():
    script = runpy.run_path(str(SETTINGS.with_name("make_settings.py")))
    assert read(SETTINGS) == script["updated_page"](), "Run docs/reference/make_settings.py"
    assert cli.commands.keys() - {"demo"} <= anchors(SETTINGS)


def test_the_manual_names_every_warning():
    codes = re.findall(r'code="(\w+)"', "".join(map(read, PACKAGE.rglob("*.py"))))
    listed = read(DOCS / "reference/warnings.md")
    assert codes
    assert not [code for code in codes if f"`{code}`" not in listed]


def test_the_example_job_file_is_valid():
    assert make_job(ROOT / "jobs/example.toml", {}).gap.days == 7


def test_the_manuals_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
    found = [(page, target, anchor) for page in pages for target, anchor in links(page)]
    assert found
    assert not [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in links(index)}
    assert {page.resolve() for page in DOCS.rglob("*.md") if page != index} <= listed
