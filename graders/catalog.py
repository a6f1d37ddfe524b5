"""From the entries under `live` or a task's `graders` to graders."""

import hashlib
import inspect
import re

from afterrun.errors import suggest
from afterrun.graders.built_in import (
    BUILT_IN,
    DEFAULT_SET,
    LAYERS,
    MAY_STALL,
    READS_STATE,
    REVISIONS,
)
from afterrun.graders.custom import Check, is_grader, load_functions
from afterrun.graders.entries import Entry, names_of, settings_for, split_entry
from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import JUDGE_KINDS, Judge, judge_entries
from afterrun.graders.versions import code_of, stable
from afterrun.model.grading import Layer
from afterrun.model.values import Json, dump_json
from afterrun.project.settings import DEFAULTS, Config, Project
from afterrun.project.yaml_files import YamlFile

_READS_OUTCOME = re.compile(r"\.(reference_)?outcome\b")


class Catalog:
    """The built-in graders and a project's own. The project's win a clash of names."""

    def __init__(
        self,
        project: Project,
        rules_version: str = "",
        config: Config | None = None,
        source: bytes | None = None,
    ) -> None:
        """`config` and `source` stand in for what afterrun.yaml and evals/graders.py hold now."""
        self._root = str(project.root)
        self._rules_version = rules_version
        self._config = config or project.config()
        self._functions = load_functions(project, source)
        self._own = {name: f for name, f in self._functions.items() if is_grader(f)}
        self._own_code = {name: code_of(check, self._root) for name, check in self._own.items()}
        self._checks = BUILT_IN | self._own

    def build(self, file: YamlFile, key: str) -> list[Grader]:
        """The graders listed under `key` in a file that has been parsed."""
        listed = self._config.live if key == "live" else (file.data or {}).get(key) or []
        entries: list[tuple[int, Entry]] = []
        for index, written in enumerate(listed):
            try:
                entries += [(index, entry) for entry in self._read(written, listed)]
            except ValueError as error:
                raise file.error([key, index], str(error)) from None
        graders: dict[str, Grader] = {}
        for (index, entry), name in zip(entries, names_of([e for _, e in entries]), strict=True):
            if name in graders:
                problem = f"two graders are called {name}. Remove one, or give it a `name`."
                raise file.error([key, index], problem)
            if name.partition(":")[0] in ("label", "feedback"):
                raise file.error([key, index], f"{name} is kept for people's verdicts. Rename it.")
            graders[name] = self._grader(name, entry)
        return list(graders.values())

    def _read(self, written: Json, listed: list[Json]) -> list[Entry]:
        kind, given, options = split_entry(written)
        if kind == DEFAULTS and kind not in self._own:
            if given not in (None, True) or options.name:
                raise ValueError("`defaults` takes no settings and no name. List its graders.")
            beside = [k for one in listed for k in (one if isinstance(one, dict) else [one])]
            return [
                Entry(name, settings_for(name, self._checks[name], None, True), options)
                for name in DEFAULT_SET
                if name not in beside
            ]
        if kind in JUDGE_KINDS and kind not in self._own:
            return judge_entries(kind, given, options, self._config)
        if kind not in self._checks:
            if kind in self._functions:
                raise ValueError(f"put @afterrun.grader above `def {kind}` in evals/graders.py.")
            hint = suggest(kind, [*self._checks, *JUDGE_KINDS, DEFAULTS])
            raise ValueError(f"there is no grader {kind}. {hint}")
        if inspect.iscoroutinefunction(self._checks[kind]):
            raise ValueError(f"{kind} is async. Make it a plain function.")
        settings = settings_for(kind, self._checks[kind], given, typed=kind not in self._own)
        if "synonyms" in settings and kind not in self._own:
            settings["synonyms"] = [*settings["synonyms"], *self._config.synonyms]
        return [Entry(kind, settings, options)]

    def _grader(self, name: str, entry: Entry) -> Grader:
        kind, settings = entry.kind, entry.settings
        if kind in self._own:
            check, layer = self._own[kind], _layer_of(self._own_code[kind])
            version = self._own_version(entry)
        elif kind in BUILT_IN:
            check, layer = BUILT_IN[kind], LAYERS[kind]
            version = self._built_in_version(name, entry, _chosen(check, settings))
        else:
            check, layer = (
                Judge(settings["assertion"], settings["model"], self._config),
                "reasoning",
            )
            asked = settings | {"max_chars": self._config.judges.max_chars}
            version, settings = self._built_in_version(name, entry, asked), {}
        options = entry.options.model_copy(update={"layer": entry.options.layer or layer})
        return Grader(
            name,
            version,
            check,
            settings,
            options,
            own_root=self._root if kind in self._own else "",
            may_stall=kind in self._own or kind in MAY_STALL,
        )

    def _own_version(self, entry: Entry) -> str:
        code = self._own_code[entry.kind]
        # A default in the user's code may be any object, and is in that code anyway.
        settings = {name: stable(value) for name, value in entry.settings.items()}
        rules = self._rules_version if _READS_OUTCOME.search(code) else ""
        return _digest([entry.kind, code, settings, entry.options.only, rules])

    def _built_in_version(self, name: str, entry: Entry, settings: dict[str, Json]) -> str:
        """The revision, followed by a hash of whatever the project adds to its meaning."""
        rules = self._rules_version if entry.kind in READS_STATE else ""
        added = [{k: repr(v) for k, v in sorted(settings.items())}, entry.options.only, rules]
        if name == entry.kind and not any(added):
            return REVISIONS[entry.kind]
        return f"{REVISIONS[entry.kind]}-{_digest([entry.kind, *added])}"


def _chosen(check: Check, settings: dict[str, Json]) -> dict[str, Json]:
    """The settings that differ from their defaults, so that a new setting changes no version."""
    parameters = inspect.signature(check).parameters
    return {
        name: value
        for name, value in settings.items()
        if (() if value == [] else value) != parameters[name].default
    }


def _digest(parts: list[Json]) -> str:
    return hashlib.sha256(dump_json(parts).encode()).hexdigest()[:8]


def _layer_of(code: str) -> Layer:
    """A guess from what the user's grader reads."""
    if not _READS_OUTCOME.search(code):
        if re.search(r"\.(tool|history)_calls\b", code):
            return "action"
        if re.search(r"\.(\w+_tokens|cost_usd|duration_ms|llm_calls)\b", code):
            return "cost"
    return "outcome"
