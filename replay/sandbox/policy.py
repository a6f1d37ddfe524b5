"""Works out, from a project's settings, what its trials get: variables, hosts and files.

It runs in the runner, once for a run. The runner reads the project's .env files on the trials'
behalf, and passes on only the variables that they may have.
"""

import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from urllib.request import getproxies_environment

from dotenv import dotenv_values

from afterrun.errors import AfterrunError
from afterrun.model.spans import TRIAL_MARK
from afterrun.project.settings import Config, Project, SandboxSettings, make_data_dir
from afterrun.replay.sandbox.files import is_within
from afterrun.replay.sandbox.hiding import (
    CREDENTIALS,
    DOTENV,
    found_in_source,
    secrets_around,
    without,
)
from afterrun.replay.sandbox.hosts import LOOPBACK, SYSTEM_SOCKETS, TELEMETRY, Host
from afterrun.replay.sandbox.mechanisms import find_mechanisms
from afterrun.replay.sandbox.plan import WORK, Limits, Restrictions
from afterrun.replay.sandbox.providers import (
    matching_variables,
    model_hosts,
    provider_files,
    provider_variables,
    supporting_hosts,
)

_PORTABLE_VARIABLES = [
    *("TZ", "OTEL_SERVICE_NAME", "OTEL_SEMCONV_*", "OTEL_INSTRUMENTATION_*", "OTEL_*_LIMIT"),
]
_MACHINE_VARIABLES = [
    *("PATH", "HOME", "LANG", "LC_*", "SYSTEMROOT", "VIRTUAL_ENV", "PYTHON*", "LD_LIBRARY_PATH"),
    *("SSL_CERT_*", "*_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "HTTP*_PROXY", "http*_proxy"),
]
# Each of these stops a library from contacting its makers, which the sandbox would refuse.
_NO_UPLOADS = {
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "DO_NOT_TRACK": "1",
    # LangSmith reads this one before its other switches, and a .env file does not replace it.
    "LANGSMITH_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "ANONYMIZED_TELEMETRY": "False",
    "NEXT_TELEMETRY_DISABLED": "1",
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
}

_LOADED_DOTENVS = (".env", ".env.local")
_IS_MISSING = re.compile(r"KeyError|required|missing|undefined|not set|must be set", re.IGNORECASE)
_IS_OF_NOTHING = re.compile(
    r"NoneType|(got|not|is) None\b|'None\b|(of|[Rr]eceived|from) undefined|Invalid URL"
)
_IS_DENIED = re.compile(r"denied|EACCES|No such file|ENOENT|not found", re.IGNORECASE)
_GIT_FAILED = re.compile(r"\bgit\b.*(exit status|exit code|status) 128|Command failed: git\b")
_IS_NOT_FOUND = re.compile(r"No such file|ENOENT|No module named|Cannot find module")
_RELATIVE_NAME = re.compile(
    rf"(?:directory:|open|scandir) '(\w[^']*|\./[^']+)'|: No module named (\w+)|/{WORK}/([^'\s]+)"
)
_NOT_PERMITTED = re.compile(r"Operation not permitted|\bEPERM\b")


@dataclass(frozen=True)
class Policy:
    """What the trials of a project may use. `task_files` hold answers, wherever they are."""

    project: Project
    config: Config
    task_files: Sequence[Path] = ()
    is_sealed: bool = False
    """Whether every connection but those to the runner just fails, without ending the process."""
    passes_variables: bool = True
    """Whether processes get the providers' variables, and those under `env`."""

    def __post_init__(self) -> None:
        dropped = self.settings.drop if self.settings else []
        for key, entries in (("hosts", self.config.hosts), ("sandbox.drop", dropped)):
            for entry in entries:
                if not list(_parsed([entry])):
                    raise AfterrunError(
                        f"{entry!r} under `{key}` in afterrun.yaml is not a host. "
                        "Write it like api.example.com, *.example.com or localhost:8080."
                    )

    @property
    def settings(self) -> SandboxSettings | None:
        """The sandbox's settings, or None if it is off."""
        return None if self.config.sandbox == "off" else self.config.sandbox

    @cached_property
    def known_variables(self) -> dict[str, str]:
        """The runner's own variables, and those of the .env file that the agent would load."""
        known: dict[str, str] = {}
        # A library such as python-dotenv takes the nearest file, from the project's folder up.
        for folder in [self.project.root, *self.project.root.parents]:
            for name in _LOADED_DOTENVS:
                known |= _read_dotenv(folder / name)
            if known:
                break
        return known | dict(os.environ)

    @cached_property
    def portable_variables(self) -> dict[str, str]:
        """The trials' variables that mean the same on another machine."""
        return self._passed_on(self.known_variables)

    @cached_property
    def variables(self) -> dict[str, str]:
        """The variables that are the same for every trial."""
        passed = matching_variables(os.environ, _MACHINE_VARIABLES) | self.portable_variables
        if paths := passed.get("PYTHONPATH"):  # The trial runs in another folder.
            passed["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
        return passed | {
            **_NO_UPLOADS,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_RESOURCE_ATTRIBUTES": f"{TRIAL_MARK}=true",
            **dict.fromkeys(("no_proxy", "NO_PROXY"), f"127.0.0.1,{unproxied}"),
        }

    def stand_ins(self, own: Mapping[str, str]) -> dict[str, str]:
        """Return each of the project's .env files as a trial with these own variables reads it."""
        return {
            path: "".join(
                f"{name}={_dotenv_value(own.get(name, value))}\n"
                for name, value in values.items()
                if name in own or name not in self.withheld
            )
            for path, values in self._dotenvs.items()
        }

    def restrictions(
        self, own_hosts: list[str], redirects: dict[str, int], reaches_providers: bool
    ) -> Restrictions | None:
        """Return what the sandbox enforces for one trial, or None if it is off.

        `own_hosts` are those that only this trial may reach, such as its runner.
        It raises AfterrunError if the sandbox cannot be enforced here.
        """
        if not (settings := self.settings):
            return None
        if problem := (mechanisms := find_mechanisms()).problem:
            raise AfterrunError(
                f"no trial was run: the sandbox cannot be enforced here, since {problem}. If this "
                "machine or container cannot reach production, add `sandbox: off` to afterrun.yaml."
            )
        allowed, models, dropped = self._hosts
        return Restrictions(
            mechanisms=mechanisms.names,
            hidden=self.hidden,
            writable=self._writable,
            hosts=[*_parsed(own_hosts), *allowed, *(models if reaches_providers else ())],
            dropped=dropped,
            models=models,
            redirects=redirects,
            proxies=_proxies(),
            limits=Limits(
                memory_mb=settings.memory_mb,
                processes=settings.processes,
                disk_mb=settings.disk_mb,
                output_mb=settings.output_mb,
            ),
        )

    @cached_property
    def _writable(self) -> list[str]:
        """The paths under `write`. The system can only allow what exists, so they are created."""
        named = self.settings.write if self.settings else []
        for name, path in zip(named, map(Path, paths := self._paths(named)), strict=True):
            try:
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.mkdir() if name.endswith("/") or not path.suffix else path.touch()
            except OSError as error:
                raise AfterrunError(
                    f"cannot create {path}, which is under `sandbox.write` in afterrun.yaml: "
                    f"{error.strerror}. Create it, or correct the path."
                ) from None
        return paths

    @cached_property
    def _hosts(self) -> tuple[list[Host], list[Host], list[Host]]:
        """The hosts that are always allowed, those of models, and those that are dropped."""
        if self.is_sealed or not self.settings:
            return [], [], [Host("*"), Host("/*"), Host("@*")]
        sources = [self.variables, *self._dotenvs.values()]
        # OLLAMA_HOST=0.0.0.0 must not open every port of this machine.
        models = {h for one in sources for h in _parsed(model_hosts(one)) if h != Host(LOOPBACK)}
        allowed = _parsed([*self.config.hosts, *supporting_hosts(self.variables)])
        exporters = [
            value
            for variables in (os.environ, *self._dotenvs.values())
            for value in matching_variables(variables, ["OTEL_EXPORTER_*ENDPOINT"]).values()
        ]
        dropped = _parsed([*TELEMETRY, *SYSTEM_SOCKETS, *self.settings.drop, *exporters])
        return list(allowed), list(models), list(dropped)

    @cached_property
    def hidden(self) -> list[str]:
        """The real paths of the files and folders that trials cannot read."""
        if not (settings := self.settings):
            return []
        project = self.project
        with suppress(OSError):  # It could not be hidden if it were made during a trial.
            make_data_dir(project)
        answers = [project.tasks_dir, project.graders_path, *self.task_files]
        lake = [path] if (path := project.lake()) and os.path.isabs(path) else []
        credentials = [os.path.join("~", path) for path in CREDENTIALS]
        hidden = self._paths([*self._secrets, *answers, *lake, *credentials, *settings.hide])
        shown = self._paths([*settings.read, *settings.write, *provider_files(self.variables)])
        # A project that is itself kept in a hidden folder must still run.
        found = set(without(hidden, shown, [str(project.root), sys.prefix]))
        return sorted(p for p in found if found.isdisjoint(map(str, Path(p).parents)))

    def may_reach(self, host: Host) -> bool:
        """Return whether `hosts` lets every trial connect to an address."""
        return host.is_among(self._hosts[0])

    def explain(self, error: str, starts_empty: bool = True) -> str | None:
        """Return how the sandbox may have caused an agent's error, if its text shows that."""
        words = set(re.findall(r"\w+", "\n".join(filter(_IS_MISSING.search, error.splitlines()))))
        for name in sorted(self.withheld):
            # pydantic-settings names a variable in lower case, on a line of its own.
            if name in words or f"{name.lower()} Field required" in " ".join(error.split()):
                return (
                    f"the agent lacked {name}, which is in a .env file that trials cannot read. "
                    f"If trials may have it, add `env: [{name}]` to afterrun.yaml."
                )
        if _IS_OF_NOTHING.search(error) and (names := ", ".join(self.withheld_but_used)):
            return (
                f"the agent crashed on a missing value, and its source uses {names} from a .env "
                "file that trials cannot read. List those that trials may have under `env` in "
                "afterrun.yaml."
            )
        for path in self.hidden if _IS_DENIED.search(error) else ():
            if path in error:
                return (
                    f"the agent could not read {path}, which is hidden from trials. If they may "
                    f'read it, add `sandbox: {{read: ["{path}"]}}` to afterrun.yaml.'
                )
        if self.settings and _GIT_FAILED.search(error):
            return (
                "Git failed, perhaps since its history is hidden from trials. If they may read it, "
                'and so the tasks, add `sandbox: {read: [".git/objects"]}` to afterrun.yaml.'
            )
        if starts_empty and (missed := self._missed_in_working_folder(error)):
            return (
                f"the agent looked for {missed} in its working folder, which is empty. To start "
                "it in the project's folder, add `in_project: true` to afterrun.yaml."
            )
        if sys.platform == "darwin" and self.settings and _NOT_PERMITTED.search(error):
            return "the sandbox refused something that the agent tried. See its last error."
        return None

    @cached_property
    def withheld_but_used(self) -> list[str]:
        """The variables in .env files that trials do not get, and the source names."""
        pattern = rf"\b(?:{'|'.join(map(re.escape, self.withheld))})\b"
        return sorted(set(found_in_source(self.project.root, pattern))) if self.withheld else []

    def _missed_in_working_folder(self, error: str) -> str | None:
        """Return the project's file or module that an error says was not found."""
        if self.config.in_project or not _IS_NOT_FOUND.search(error):
            return None
        root = self.project.root
        names = (name for found in _RELATIVE_NAME.findall(error) for name in found if name)
        return next(
            (n for n in names if any(map(os.path.exists, (root / n, root / f"{n}.py")))), None
        )

    def _passed_on(self, variables: Mapping[str, str]) -> dict[str, str]:
        if not self.passes_variables:
            return {}
        listed = matching_variables(variables, [*_PORTABLE_VARIABLES, *self.config.env])
        return provider_variables(variables, self._aws_may_be_for_the_model) | listed

    @cached_property
    def withheld(self) -> set[str]:
        """The variables in .env files that trials do not get."""
        names = {name: value for values in self._dotenvs.values() for name, value in values.items()}
        return names.keys() - self._passed_on(names | self.known_variables).keys()

    @cached_property
    def _dotenvs(self) -> dict[str, dict[str, str]]:
        """The variables of each hidden .env file that the agent may try to load."""
        root = str(self.project.root)
        return {
            path: _read_dotenv(Path(path))
            for path in (self._secrets if self.settings else ())
            if DOTENV.fullmatch(os.path.basename(path))
            and os.path.realpath(path) in self.hidden
            and (is_within(path, root) or is_within(root, os.path.dirname(path)))
        }

    @cached_property
    def _secrets(self) -> list[str]:
        return secrets_around(self.project.root)

    @cached_property
    def _aws_may_be_for_the_model(self) -> bool:
        """Whether AWS credentials are passed on. A profile or a lake's keys need evidence."""
        is_lake_in_s3 = (self.config.lake or "").startswith("s3://")
        has_other_use = is_lake_in_s3 or "AWS_PROFILE" in self.known_variables
        if not has_other_use or "AWS_PROFILE" in self.config.env:
            return True
        return any(found_in_source(self.project.root, r"(?i)bedrock|\bstrands\b"))

    def _paths(self, paths: Iterable[str | Path]) -> list[str]:
        return [os.path.realpath(self.project.root / os.path.expanduser(path)) for path in paths]


def _proxies() -> dict[str, str] | None:
    """Return the user's proxies if trials must go through the HTTP proxy, and otherwise None."""
    proxies = getproxies_environment()
    is_transparent = sys.platform == "linux" and _c_library() == "glibc"
    has_proxy = "http" in proxies or "https" in proxies
    return proxies if has_proxy or not is_transparent else None


@cache
def _c_library() -> str:
    return platform.libc_ver()[0]


def _read_dotenv(path: Path) -> dict[str, str]:
    with suppress(OSError, UnicodeError):  # The agent could not have loaded it either.
        if path.is_file():
            values = dotenv_values(path, encoding="utf-8-sig")
            return {name: value for name, value in values.items() if value is not None}
    return {}


def _dotenv_value(value: str) -> str:
    """Quote a value in the way that the most readers of .env files understand."""
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False) if re.search(r"['\n\\]", value) else f"'{value}'"


def _parsed(entries: Iterable[str]) -> Iterator[Host]:
    for entry in entries:
        with suppress(ValueError):
            host = Host.parse(entry)
            # The supervisor knows a socket by its real path, and /var/run is usually a link.
            yield Host(os.path.realpath(host.name)) if host.name.startswith("/") else host
