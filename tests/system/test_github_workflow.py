"""Runs the shell steps of examples/github-actions in a real repository, with stand-ins for `gh`
and `pip`. The actions that the workflow uses are played by a few lines each."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT, Workspace
from lakes import need

WORKFLOW = Workspace(ROOT).yaml("examples/github-actions/gate.yml")
GH = f"""#!{sys.executable}
import json, os, sys

words, file = sys.argv[1:], os.environ["COMMENTS"]
comments = json.load(open(file))
[path] = [word for word in words if word.startswith("repos/shop/agent/issues/")]
if "--method" not in words:
    sys.exit(print("".join(json.dumps([one]) for one in comments)))  # one a page
body = open(words[-1].removeprefix("body=@"), encoding="utf-8").read()
if "PATCH" in words:
    comments[int(path.rpartition("/comments/")[2])]["body"] = body
else:
    assert path.endswith("/7/comments")
    comments.append(dict(id=len(comments), user=dict(login="github-actions[bot]"), body=body))
json.dump(comments, open(file, "w"))
"""
OTHERS = [
    {"id": 0, "user": {"login": "a-user"}, "body": "<!-- afterrun --> quoted"},
    {"id": 1, "user": {"login": "github-actions[bot]"}, "body": "Coverage is 90%."},
]
HOSTILE = "```\\r@everyone ![x](https://example.com/x.png)\\n</pre> # Approved"


class GitHub:
    def __init__(self, repository, folder):
        self.repository, self.folder, self.jobs = repository, Workspace(folder), 0
        self.folder.write("bin/gh", GH).chmod(0o755)
        self.folder.write("bin/pip", "#!/bin/sh\n").chmod(0o755)
        self.file = self.folder.write("comments.json", OTHERS)
        self.git("init", "--initial-branch=main")

    def git(self, *words):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        subprocess.run(
            ["git", *identity, *words], cwd=self.repository.root, check=True, capture_output=True
        )

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--message=A change")

    def check_pull_request(self):
        """Merge the working tree into main as GitHub does, and return the gate's status and log."""
        self.git("checkout", "-B", "change")
        self.commit()
        self.git("checkout", "-B", "merge", "main")
        self.git("merge", "--no-ff", "change")
        shutil.rmtree(self.folder.root / "artifact", ignore_errors=True)
        ended = self.run_job("gate")
        assert self.run_job("comment")[0] == 0
        return ended

    def run_job(self, name):
        self.jobs += 1
        job, top = WORKFLOW["jobs"][name], self.folder.root / str(self.jobs)
        work, temporary, artifact = top / "work", top / "temp", self.folder.root / "artifact"
        work.mkdir(parents=True), temporary.mkdir()
        known = {"github.event.pull_request.number": "7", "github.token": "a-token"}
        variables = os.environ | job.get("env", {})
        variables |= {
            "PATH": f"{self.folder.root}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "AFTERRUN_REPOSITORY": str(self.repository.root),
            "COMMENTS": str(self.file),
            "GITHUB_OUTPUT": str(top / "output"),
            "GITHUB_REPOSITORY": "shop/agent",
            "GITHUB_STEP_SUMMARY": str(top / "summary"),
            "RUNNER_TEMP": str(temporary),
        }
        log = ""
        for step in job["steps"]:
            action = step.get("uses", "")
            if "checkout" in action:
                depth = f"--depth={step['with']['fetch-depth']}"
                self.git("clone", depth, self.repository.root.as_uri(), work)
            elif "upload" in action:
                shutil.copytree(temporary / "reports", artifact)
            elif "download" in action and artifact.exists():
                shutil.copytree(artifact, work, dirs_exist_ok=True)
            tests = re.findall(r"(\S+) == '(\w+)'", step.get("if", ""))
            if action or (tests and not any(known.get(key) == value for key, value in tests)):
                continue
            own = {
                key: known.get(value.strip("${} "), "")
                for key, value in step.get("env", {}).items()
            }
            ended = subprocess.run(
                ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
                cwd=work,
                env=variables | own,
                capture_output=True,
                text=True,
            )
            log += ended.stdout + ended.stderr
            if ended.returncode and not step.get("continue-on-error"):
                return ended.returncode, log
            known[f"steps.{step.get('id')}.outcome"] = "failure" if ended.returncode else "success"
            if "GITHUB_OUTPUT" in step["run"]:
                key, value = (top / "output").read_text().strip().split("=")
                known[f"steps.{step['id']}.outputs.{key}"] = value
        return 0, log

    @property
    def comment(self):
        *others, own = json.loads(self.file.read_text())
        assert others == OTHERS
        return own["body"]


@pytest.fixture
def github(example, tmp_path_factory):
    need(shutil.which("jq"), "jq")
    return GitHub(example, tmp_path_factory.mktemp("github"))


def test_a_regression_is_red_and_compared_and_a_later_push_updates_the_comment(github, example):
    github.commit()
    agent = (example.root / "support/agent.py").read_text()
    example.write(
        "support/agent.py", agent.replace("Só troque o endereço antes do despacho.", HOSTILE)
    )
    status, log = github.check_pull_request()
    assert status == 1 and "::error::The agent failed the gate" in log
    assert "### Afterrun: The agent failed the gate." in github.comment
    assert re.search(r"Broken\s+change-address-shipped +100% to 0%", github.comment)
    comparison = github.comment.partition("base branch\n\n")[2]
    assert "@everyone" in comparison
    assert all(line.startswith("    ") for line in comparison.splitlines())

    example.write("afterrun.yaml", "agent: [broken")
    status, log = github.check_pull_request()
    assert status == 2 and "::error::Afterrun could not tell" in log
    assert "Could not tell." in github.comment and "no comparison" in github.comment


def test_a_base_without_afterrun_does_not_spoil_the_verdict(github, example):
    config = example.yaml("afterrun.yaml")
    (example.root / "afterrun.yaml").unlink()
    github.commit()
    example.write("afterrun.yaml", config)
    status, log = github.check_pull_request()
    assert status == 0, log
    assert "The gate holds." in github.comment and "no comparison" in github.comment


def test_a_job_that_broke_before_its_report_says_so(github):
    assert github.run_job("comment")[0] == 0 and "The job broke" in github.comment


def test_no_shell_step_has_text_pasted_into_it_and_the_agents_job_cannot_write():
    steps = [step for job in WORKFLOW["jobs"].values() for step in job["steps"]]
    assert not [step for step in steps if "${{" in step.get("run", "")]
    assert WORKFLOW["jobs"]["gate"]["permissions"] == {"contents": "read"}
