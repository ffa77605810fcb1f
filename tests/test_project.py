"""The project's own rules: imports point one way, and the manual is complete."""

import re
from pathlib import Path

from kinsplit.cli.main import cli
from kinsplit.cli.options import make_job

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "pipeline/kinsplit"
LAYERS = ["kernel", "runtime", "reading", "groups", "search", "assignment", "seal", "output"]
LAYERS += [
    "references",
    "incremental",
    "series",
    "presenting",
    "forecast",
    "planning",
    "linking",
    "attempts",
]
LAYERS += ["splitting", "auditing", "calibration", "driver", "scheduling", "using", "inspecting"]
LAYERS += ["scoring", "exporting", "cli"]
#: These pages name other programs' flags too.
DEPLOYMENT = {
    f"{n}.md" for n in ("container", "kubernetes", "slurm", "airflow", "dagster", "cluster")
}


def layer(name):
    return LAYERS.index(name) if name in LAYERS else -1


def test_imports_point_one_way():
    backwards = [
        (path.name, imported)
        for path in PACKAGE.rglob("[a-z]*.py")
        for imported in re.findall(r"from kinsplit\.(\w+)", path.read_text())
        if layer(imported) > layer(path.relative_to(PACKAGE).with_suffix("").parts[0])
    ]
    assert not backwards


def test_the_manual_names_every_setting_and_no_other():
    flags = {name for own in cli.commands.values() for p in own.params for name in p.opts}
    flags = {name for name in flags if name.startswith("--")}
    named = {
        p.name: set(re.findall(r"`(--[a-z-]+)", p.read_text())) for p in ROOT.glob("docs/*.md")
    }
    assert named["settings.md"] == flags
    assert set().union(*(own for name, own in named.items() if name not in DEPLOYMENT)) == flags


def test_the_manual_names_every_warning():
    codes = re.findall(r'code="(\w+)"', "".join(map(Path.read_text, PACKAGE.rglob("*.py"))))
    listed = (ROOT / "docs/output.md").read_text().partition("## Warnings")[2]
    assert codes
    assert not [code for code in codes if f"`{code}`" not in listed]


def test_the_example_job_file_is_valid():
    assert make_job(ROOT / "jobs/example.toml", {}).gap.days == 7


def test_the_manuals_links_lead_somewhere():
    links = [
        (page.parent / name, anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for name, anchor in re.findall(r"\]\(([\w/]+\.md)#?([\w-]*)\)", page.read_text())
    ]
    assert links
    for page, anchor in links:
        headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
        assert anchor in {"", *(re.sub(",? ", "-", heading.lower()) for heading in headings)}
