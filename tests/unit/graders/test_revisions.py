"""A built-in grader's version changes when its meaning does, and only then."""

import pytest

from afterrun.graders import catalog
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import built_in
from afterrun.model.grading import Grade
from afterrun.project.settings import Project

JUDGES = {"model": "openai:gpt-5"}


@pytest.fixture
def versions(project):
    def versions(*live, rules="", **config):
        project.write("afterrun.yaml", {"live": list(live), "judges": JUDGES} | config)
        found = Project(project.root)
        return [g.version for g in Catalog(found, rules).build(found.config_file(), "live")]

    return versions


def test_rewriting_a_built_in_grader_keeps_its_version(versions, monkeypatch):
    def max_calls(episode, limit: int, tool: str | None = None, new_setting: bool = False):
        return Grade("pass")

    before = versions({"max_calls": 5})
    monkeypatch.setitem(catalog.BUILT_IN, "max_calls", built_in("cost", revision="1")(max_calls))
    assert versions({"max_calls": 5}) == before
    monkeypatch.setitem(catalog.BUILT_IN, "max_calls", built_in("cost", revision="99")(max_calls))
    assert versions({"max_calls": 5}) == [before[0].replace("1-", "99-", 1)]


def test_rewording_a_judge_keeps_its_version_until_its_revision_is_raised(versions, monkeypatch):
    before = versions({"judge": "It is polite."})
    monkeypatch.setattr("afterrun.graders.judging.judge.INSTRUCTIONS", "Decide: {assertion}")
    assert versions({"judge": "It is polite."}) == before
    monkeypatch.setattr(catalog, "JUDGE_REVISION", "99")
    assert versions({"judge": "It is polite."}) != before


def test_what_a_project_adds_to_the_meaning_is_in_the_version(versions):
    found = [
        *versions("unchanged"),
        *versions("unchanged", rules="abc"),
        *versions({"unchanged": "orders"}),
        *versions({"unchanged": True, "only": {"service": "shop"}}),
        *versions({"only_changed": "orders", "name": "unchanged"}),
        *versions({"no_false_claim": True, "name": "unchanged"}),
        *versions({"contains": "Av."}),
        *versions({"contains": "Av."}, synonyms=[["Av.", "Avenida"]]),
        *versions({"judge": "It is polite."}),
        *versions({"judge": "It is brief."}),
        *versions({"judge": "It is brief."}, judges={"model": "openai:gpt-5-mini"}),
        *versions({"judge": "It is brief."}, judges=JUDGES | {"max_chars": 5000}),
    ]
    assert len(set(found)) == len(found)
    assert versions({"no_loops": 3, "weight": 2}, rules="abc") == versions("no_loops")
    assert versions({"contains": "Av."}, rules="abc") == versions({"contains": "Av."})


def test_versions_that_stored_grades_have_stay(project, versions):
    """The first release gave these to the same entries."""
    code = "import afterrun\n@afterrun.grader\ndef few(episode, most=1):\n    return most > 1\n"
    project.write("evals/graders.py", code)
    assert versions("no_loops", {"few": 2}) == [
        "45b6c523",
        "cfd54676",
    ]
