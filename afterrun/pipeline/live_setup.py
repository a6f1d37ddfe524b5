"""Loads the settings, the tool rules and the live graders, and keeps them up to date."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from afterrun.collector.redaction import Redactor
from afterrun.errors import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.graders.pool import GraderPool
from afterrun.project.settings import Config, Project, Redaction
from afterrun.project.user_code import forget_imports, imported_files
from afterrun.replay.environment.recorded import ServiceRules
from afterrun.replay.simulators.records.rules import rules_version
from afterrun.replay.simulators.records.simulator import ToolCode
from afterrun.replay.simulators.registry import load_rules

LearnedRules = dict[str | None, ServiceRules | None]
"""By service, the rules that a server has learned in the background."""

log = logging.getLogger(__name__)


class ProjectSetup:
    """The settings, tool rules and live graders, as the project's files had them at one moment.

    Its workers get those same contents, whatever an editor has done to the files since.
    """

    def __init__(self, project: Project) -> None:
        self.config_file = project.config_file()
        self.config = self.config_file.parse(Config)
        self.rules = load_rules(project.rules_path)
        ToolCode(self.rules)  # This raises if evals/tools.py does not load.
        source, has_code = _contents(project.graders_path) or b"", self.rules.code is not None
        self.rules_version = rules_version(self.rules)
        load = partial(Catalog, project, self.rules_version, self.config, source, has_code)
        self.pool = GraderPool(load, self.config.grader_timeout, pauses=True)
        self.graders = load(runner=self.pool.grade).build(self.config_file, "live")
        self.learned_rules: LearnedRules = {}

    def close(self) -> None:
        self.pool.close()


class LiveSetup:
    """Loads the project's files again when they change, so that a server needs no restart."""

    def __init__(self, project: Project, key: Callable[[], bytes]) -> None:
        self._project = project
        self._key = key
        self._lock = threading.Lock()
        self._files: dict[Path, bytes | None] | None = None
        self._setup: ProjectSetup | None = None
        self._redactor: tuple[Redaction, Redactor] | None = None
        self._problem: str | None = None

    def current(self) -> ProjectSetup:
        """Return the setup that the files describe now, or raise if they do not load."""
        setup = self.last_good()
        if self._problem:
            raise AfterrunError(self._problem)
        return setup

    def last_good(self) -> ProjectSetup:
        """Return the latest setup that loaded, so that a half-finished edit does not stop live
        grading.

        It raises only if none ever did.
        """
        with self._lock:
            if self._files is None or self._files != {p: _contents(p) for p in self._files}:
                self._load()
            if self._setup is None:
                raise AfterrunError(self._problem)
            return self._setup

    def config(self) -> Config:
        """Return the settings, even if the graders have never loaded."""
        try:
            return self.last_good().config
        except AfterrunError:
            return self._project.config()

    def redactor(self) -> Redactor:
        """Return the redactor for the current settings.

        It is kept across edits to other settings, since it remembers values of the traces under
        way.
        """
        settings = self.config().redact
        with self._lock:
            if self._redactor is None or self._redactor[0] != settings:
                self._redactor = settings, Redactor(settings, self._key())
            return self._redactor[1]

    def drop_learned_rules(self) -> None:
        if self._setup:
            self._setup.learned_rules = {}

    def close(self) -> None:
        if self._setup:
            self._setup.close()

    def _load(self) -> None:
        """Load the files, and note their contents and those of the project's modules that they
        import.
        """
        project = self._project
        paths = [project.config_path, project.graders_path, project.rules_path]
        paths.append(project.rules_path.with_suffix(".py"))
        self._files = {path: _contents(path) for path in paths}
        watched = imported_files(project)
        forget_imports(project)
        try:
            # The old setup's workers end once nothing uses it.
            self._setup, self._problem = ProjectSetup(project), None
        except AfterrunError as error:
            self._problem = str(error)
            if self._setup:
                log.warning("still using the earlier settings, because %s", error)
        self._files = {
            path: _contents(path) for path in watched + imported_files(project)
        } | self._files


def _contents(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
