"""Runs the manual's examples, in order, in a copy of the example project."""

import re
import shlex
import subprocess
import sys

import pytest

from afterrun.cli.main import cli
from helpers import ROOT, RULE, call, conversation, export, labelled, request

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCALE = ROOT / "docs/scale.md"  # tests/cluster runs its examples
NOT_RUN = ("afterrun serve", "afterrun init")  # tests/test_serve.py and test_package.py run these


def blocks(page):
    return re.findall(r"^```(sh|sql|python|yaml)\n(.*?)^```", page.read_text(), re.M | re.S)


def add_a_past(example):
    refused = call("get_order", {"order_id": "A-9"}, error="order not found")
    example.load(request(*labelled(conversation(refused), plan="pro")))
    example.run("label", "a8e527a8", "pass", "--grader", RULE)
    config = example.yaml("afterrun.yaml")
    example.write("afterrun.yaml", config | {"live": [RULE, {"max_calls": 1}, "valid_arguments"]})
    example.run("grade")
    example.run("run", "-k", 2)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p) and p != SCALE], ids=lambda page: page.name
)
def test_the_examples_work(example, page):
    example.run("import", *export("shipped")[0], *export("good")[0])
    if page.name == "recipes.md":
        add_a_past(example)
    for language, code in blocks(page):
        if page.name == "judges.md":  # with no model here, its settings only have to load
            example.write("afterrun.yaml", code)
            assert example.json("status")["problems"] == []
        elif named := re.match(r"# (\S+\.(py|yaml))\n", code):
            example.write(named[1], code)
            assert example.json("grade")["verdicts"]["error"] == 0
        elif language == "sql":
            assert example.sql(code)
        elif language == "python":
            subprocess.run([sys.executable, "-c", code], cwd=example.root, check=True)
        elif language == "sh":
            for line in code.splitlines():
                if line.startswith("afterrun ") and not line.startswith(NOT_RUN):
                    words = shlex.split(line, comments=True)[1:]
                    example.run(*words, status=int("# exits with 1" in line))


def test_every_command_and_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    commands = [*cli.commands.values(), *cli.commands["tools"].commands.values()]
    flags = {flag for c in commands for p in c.params for flag in p.opts if flag.startswith("-")}
    assert [
        word for word in [*(f"`{name}" for name in cli.commands), *flags] if word not in manual
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
