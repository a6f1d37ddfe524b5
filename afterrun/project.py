"""A user's project: where its files are, and its afterrun.yaml."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from afterrun.model.values import Json
from afterrun.yaml_files import Section, YamlFile

CONFIG_NAME = "afterrun.yaml"


class Config(Section):
    format: Literal[1] = 1
    agent: str | None = None
    """MODULE:FUNCTION."""
    live: list[Json] = []
    """The graders of live traces."""
    env: list[str] = []
    """Environment variables, or patterns of them, that trials get besides the model's keys."""
    unwrapped: list[str] = []
    """Known tools that need no `@afterrun.tool`."""
    timeout: float = Field(default=120, gt=0)
    """Seconds for one trial."""


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls, start: Path | None = None) -> "Project":
        """The nearest folder with an afterrun.yaml, from `start` up; with none, `start`."""
        start = (start or Path.cwd()).resolve()
        folders = [start, *start.parents]
        return cls(next((f for f in folders if (f / CONFIG_NAME).is_file()), start))

    @property
    def config_path(self) -> Path:
        return self.root / CONFIG_NAME

    @property
    def graders_path(self) -> Path:
        return self.root / "evals" / "graders.py"

    @property
    def rules_path(self) -> Path:
        return self.root / "evals" / "tools.yaml"

    @property
    def tasks_dir(self) -> Path:
        return self.root / "evals" / "tasks"

    @property
    def data_dir(self) -> Path:
        return self.root / ".afterrun"

    def config_file(self) -> YamlFile:
        path = self.config_path
        return YamlFile.read(path) if path.exists() else YamlFile(path, None)

    def config(self) -> Config:
        return self.config_file().parse(Config)
