"""The live graders and the tool rules, as the project's files have them now."""

import logging
import threading
from dataclasses import dataclass

from afterrun.errors import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import Grader
from afterrun.model.grading import Graded
from afterrun.model.transcript import Transcript
from afterrun.project import Config, Project
from afterrun.replay.live import live_episode
from afterrun.replay.rules import Rules, load_rules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    config: Config
    graders: list[Grader]
    rules: Rules

    @classmethod
    def load(cls, project: Project) -> "Setup":
        file = project.config_file()
        config = file.parse(Config)
        return cls(config, Catalog(project).build(file, "live"), load_rules(project.rules_path))

    def grade(self, transcript: Transcript) -> Graded:
        episode = live_episode(transcript, self.rules)
        return Graded(transcript, [grader(episode) for grader in self.graders])


class LiveSetup:
    """Loads the files again when they change, so that a running server needs no restart."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._lock = threading.Lock()
        self._contents: list[bytes | None] | None = None
        self._setup: Setup | None = None
        self._problem: str | None = None

    def current(self) -> Setup:
        """Raises if the files are broken."""
        setup = self.last_good()
        if self._problem:
            raise AfterrunError(self._problem)
        return setup

    def last_good(self) -> Setup:
        """A half-finished edit must not stop live grading."""
        project = self._project
        paths = [project.config_path, project.graders_path, project.rules_path]
        with self._lock:
            contents = [path.read_bytes() if path.is_file() else None for path in paths]
            if contents != self._contents:
                self._contents = contents
                try:
                    self._setup, self._problem = Setup.load(project), None
                except AfterrunError as error:
                    self._problem = str(error)
                    if self._setup:
                        log.warning("still using the earlier settings, because %s", error)
            if self._setup is None:
                raise AfterrunError(self._problem)
            return self._setup
