"""Finds the command that starts a project's app, and makes it fit for a trial."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from afterrun.model.values import decoded
from afterrun.workflows.proposal.python_source import PythonApp, module_of

_PYTHONS = ("python", "python3")
_PYTHON_SERVERS = ("uvicorn", "gunicorn", "hypercorn", "flask", "fastapi", "quart", "granian")
_NODE_PROGRAMS = ("node", "npm", "npx", "pnpm", "yarn", "tsx", "ts-node", "next", "bun", "deno")
_SCRIPT = re.compile(r"[\w./-]+\.(py|[cm]?[jt]s|sh)")
_PORT_OPTION = re.compile(
    r"(--port[= ]|(?<!\S)-p |(?:--bind[= ]|(?<!\S)-b )[\"']?[\w.]*:)"
    r"(?:\d+|\$\{PORT[^}]*\}|\$PORT\b|\"\$\{?PORT[^\"]*\")"
)
# One process keeps a conversation in one memory, and a trial's files do not change.
_NOT_FOR_TRIALS = re.compile(
    r" (?:--reload|--watch|--hot|--workers[= ]\S+|-w \d+|--env-file[= ]\S+)(?!\S)|(?<=tsx) watch\b"
)
_PORT_OPTIONS = {"gunicorn": "--bind 127.0.0.1:{port}", "hypercorn": "--bind 127.0.0.1:{port}"}
_READS_PORT = re.compile(r"""env\.PORT\b|(?:environ|getenv|env)(?:\.get)?[(\[]["']PORT["']""")
_OWN_PORT = re.compile(r"(?:\.listen\(|\bport\s*[:=])[^\n]{0,60}?\b(\d{4,5}|80)\b", re.IGNORECASE)
_RUNS_ON_IMPORT = re.compile(r"^\w+\.run\(|^\S.*\.parse_args\(", re.MULTILINE)
_USUAL_PORTS = {"Flask(": "5000", "uvicorn.run(": "8000", "hono": "3000"}


@dataclass(frozen=True)
class Start:
    """A command that starts the app, and where it was found."""

    command: str
    source: str

    @property
    def setting(self) -> str | list[str]:
        """The command as a list of words, unless it needs a shell."""
        with suppress(ValueError):
            if not re.search(r"[$|&;<>]|^\w+=", self.command):
                return shlex.split(self.command)
        return self.command


def find_python(root: Path) -> str | None:
    """Return the Python of the project's own virtual environment, if it has one."""
    folders = sorted(root.glob("*/pyvenv.cfg"), key=lambda path: path.parent.name != ".venv")
    folders += sorted(root.glob("[!.]*/*venv/pyvenv.cfg"))  # as in backend/.venv
    programs = (f.parent / name for f in folders for name in ("bin/python", "Scripts/python.exe"))
    return next((p.relative_to(root).as_posix() for p in programs if os.path.lexists(p)), None)


def declared_starts(root: Path, folder: str, is_python: bool | None) -> Iterator[Start]:
    """Yield the commands that the project deploys with, if they can run here.

    `folder` holds the app's package.json. `is_python` leaves out commands of the other language.
    """
    scripts = _scripts(root / folder)
    found = [*_procfile(root), *_dockerfile(root)] if folder == "." else []
    found += [Start(scripts[n], "package.json") for n in ("start", "dev", "serve") if n in scripts]
    for start in found:
        command = re.sub(r"^exec |^(?:uv|poetry|pipenv) run (?:--\S+ )*", "", start.command.strip())
        if script := re.fullmatch(r"(?:npm|pnpm|yarn)(?: run)? ([\w:-]+)", command):
            command = scripts.get(script[1], command)
        program, *arguments = command.split() or [""]
        names = {PurePosixPath(word).name for word in (program, *arguments)}
        others = _NODE_PROGRAMS if is_python else (*_PYTHONS, *_PYTHON_SERVERS)
        files = [word for word in (program, *arguments) if _SCRIPT.fullmatch(word)]
        is_unbuilt = command.startswith("next start") and not (root / folder / ".next").is_dir()
        if not program or is_unbuilt or (is_python is not None and names.intersection(others)):
            continue
        if all((root / folder / file).is_file() for file in files):
            command = _for_a_trial(command, root)
            inside = "" if folder == "." else f"cd {shlex.quote(folder)} && "
            yield Start(inside + command, start.source)


def is_installed(start: Start, root: Path) -> bool:
    """Return whether the command's program is here. A shell's command is taken to be."""
    if isinstance(words := start.setting, str):
        return True
    own = (root / folder / words[0] for folder in (".", "node_modules/.bin"))
    return bool(shutil.which(words[0])) or any(map(os.path.lexists, own))


def python_start(app: PythonApp, root: Path) -> Start:
    """Return a command for a Python app that the project does not say how to start."""
    folder = _import_folder(app.file, root)
    module = module_of(PurePosixPath(app.file).relative_to(folder).as_posix())
    words = [find_python(root) or ("python" if shutil.which("python") else "python3"), "-m"]
    if _RUNS_ON_IMPORT.search(_read(root / app.file)):
        return Start(_for_a_trial(shlex.join([words[0], app.file]), root), app.file)
    if app.framework == "Flask":
        target = app.file.removesuffix("/__init__.py")
        words += ["flask", "--app", target if app.name == "app" else f"{target}:{app.name}", "run"]
    else:
        words += ["uvicorn", f"{module}:{app.name}", *["--factory"] * app.is_factory]
        words += ["--app-dir", folder] if folder != "." else []
    return Start(f"{shlex.join(words)} --port {{port}}", app.file)


def node_start(texts: dict[str, str]) -> Start | None:
    """Return a command for the file that listens, in a Node project with no script for that."""
    for file, text in texts.items():
        if re.search(r"\.listen\(|\bserve\(", text):
            return Start(f"{'tsx' if file.endswith('ts') else 'node'} {shlex.quote(file)}", file)
    return None


def port_of(start: Start, texts: dict[str, str]) -> str | None:
    """Return `{port}` if the app can be given one, or else the port that it takes, if known."""
    if "{port}" in start.command:
        return "{port}"
    servers = [text for text in texts.values() if re.search(r"\.(listen|run)\(|\bserve\(", text)]
    servers = [text for file, text in texts.items() if file in start.command.split()] + servers
    for text in servers:
        if _READS_PORT.search(text):
            return "{port}"
        if own := _OWN_PORT.search(text):
            return own[1]
    if any(map(_READS_PORT.search, texts.values())):
        return "{port}"
    return next((p for sign, p in _USUAL_PORTS.items() if any(sign in t for t in servers)), None)


def _import_folder(file: str, root: Path) -> str:
    """Return the folder from which a file's own imports are resolved."""
    path, text = PurePosixPath(file), _read(root / file)
    imported = set(re.findall(r"^(?:from|import) (\w+)", text, re.MULTILINE))
    for folder in reversed(path.parents):
        own = (f"{name}{end}" for name in imported for end in (".py", "/__init__.py"))
        is_own_package = path.relative_to(folder).parts[0] in imported
        if is_own_package or any((root / folder / one).is_file() for one in own):
            return str(folder)
    return "src" if path.parts[0] == "src" and not (root / "src/__init__.py").exists() else "."


def _for_a_trial(command: str, root: Path) -> str:
    """Give a command the trial's port and the project's virtual environment."""
    command = _PORT_OPTION.sub(r"\1{port}", _NOT_FOR_TRIALS.sub("", command))
    command = re.sub(r"^nodemon\b", "node", command.replace("0.0.0.0", "127.0.0.1"))
    server = next((word for word in command.split() if word in _PYTHON_SERVERS), None)
    scripts = (_read(root / word) for word in command.split() if _SCRIPT.fullmatch(word))
    has_option = any(re.search(r"""add_argument\([^)]*["']--port["']""", text) for text in scripts)
    if "{port}" not in command and (server or has_option or command.startswith("next ")):
        command += f" {_PORT_OPTIONS.get(server or '', '--port {port}')}"
    program, _, rest = command.partition(" ")
    if (python := find_python(root)) and program in (*_PYTHONS, *_PYTHON_SERVERS):
        own = PurePosixPath(python).with_stem("python" if program in _PYTHONS else program)
        return f"{shlex.quote(str(own))} {rest}"
    return command


def _procfile(root: Path) -> Iterator[Start]:
    for command in re.findall(r"^web:\s*(.+)", _read(root / "Procfile"), re.MULTILINE):
        yield Start(command, "Procfile")


def _dockerfile(root: Path) -> Iterator[Start]:
    stage = re.split(r"(?im)^FROM ", re.sub(r"\\\r?\n\s*", "", _read(root / "Dockerfile")))[-1]
    given = dict(re.findall(r"^(ENTRYPOINT|CMD|WORKDIR)\s+(.+)", stage, re.MULTILINE))
    parts = []
    for key in ("ENTRYPOINT", "CMD"):
        words = decoded(given.get(key, "").strip())
        if isinstance(words, list):
            words = list(map(str, words))
            is_shell = len(words) == 3 and words[0].endswith("sh") and words[1] == "-c"
            words = words[2] if is_shell else shlex.join(words)
        # An entry point that only prepares the container is left out.
        is_wrapper = key == "ENTRYPOINT" and re.search(r"\.sh\b|tini|-init\b", str(words))
        parts += [] if is_wrapper and "CMD" in given else [str(words)]
    folder = given.get("WORKDIR", "/app").strip().rstrip("/")
    if command := " ".join(parts).strip():
        yield Start(re.sub(rf"(?<!\S){re.escape(folder)}/", "", command), "Dockerfile")


def _scripts(folder: Path) -> dict[str, str]:
    package = decoded(_read(folder / "package.json"))
    scripts = package.get("scripts") if isinstance(package, dict) else None
    return {k: str(v) for k, v in scripts.items()} if isinstance(scripts, dict) else {}


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""
