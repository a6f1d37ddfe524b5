"""What Afterrun tells users to install. It is in no package index, so it must never name itself."""

import re
import shlex
import subprocess
import sys
import tomllib
import venv

import pytest

from afterrun.client import require_scale
from afterrun.errors import AfterrunError, install_advice
from helpers import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
BY_NAME = re.compile(
    r"(?<![\w/])afterrun\[[a-z,]+\]|(pipx? install|uv add|uv tool install|npm i(nstall)?)"
    r"( -\S+)* +['\"]?afterrun(-sdk)?(?![\w/.-])|(uvx|npx) afterrun"
)


def test_no_message_or_page_installs_afterrun_by_name():
    files = ["*.py", "*.md", "*.html", "*.yml", "*.yaml", "*.ts", "*.mjs", ":!tests"]
    names = subprocess.check_output(["git", "ls-files", *files], cwd=ROOT, text=True).splitlines()
    found = [
        f"{name}: {line}"
        for name in names
        for line in (ROOT / name).read_text("utf-8").splitlines()
        if BY_NAME.search(line)
    ]
    assert "README.md" in names and found == []
    assert BY_NAME.search("pip install 'afterrun[llm]'") and BY_NAME.search("uv add afterrun-sdk")


def package_in(requirement):
    return re.match(r"[\w-]+", requirement)[0]


@pytest.mark.parametrize("extra", ["llm", "scale"])
def test_the_advice_installs_the_extras_own_requirements_for_this_python(extra):
    words = shlex.split(install_advice(extra).split("`")[1])
    assert sys.executable in words
    named = words[max(words.index(sys.executable), words.index("install")) + 1 :]
    assert named and set(map(package_in, named)) <= set(map(package_in, EXTRAS[extra]))


def test_the_advice_works_in_an_environment_without_pip(tmp_path):
    venv.create(tmp_path / "my env")
    python = str(tmp_path / "my env/bin/python")
    code = "from afterrun.errors import install_command; print(install_command('a>=1'))"
    said = subprocess.check_output([python, "-c", code], env={"PYTHONPATH": str(ROOT), "PATH": ""})
    assert shlex.split(said.decode()) == ["pip", "--python", python, "install", "a>=1"]


def test_a_python_that_ray_does_not_support_is_named_as_the_cause(monkeypatch):
    [limit] = re.findall(r"ray.*python_version < '3\.(\d+)'", " ".join(EXTRAS["scale"]))
    monkeypatch.setattr("afterrun.client.find_spec", lambda _: None)
    monkeypatch.setattr(sys, "version_info", (3, int(limit), 0))
    with pytest.raises(AfterrunError, match=rf"only on Python 3\.11 to 3\.{int(limit) - 1}\."):
        require_scale("--ray", "ray")
