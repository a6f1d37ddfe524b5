"""Finds the files that must be hidden from trials, in and around a project."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from afterrun.replay.sandbox.files import is_installed, is_within, repository_of

DOTENV = re.compile(
    r"(\.env([-_.~].*)?|.*\.env(\.(bak|backup|old|orig|local)|~)?|\.dev\.vars)"
    r"(?<!example)(?<!sample)(?<!template)"
)
_OTHER_SECRETS = (".envrc", "secrets.toml", ".netrc")
CREDENTIALS = [
    *(".ssh", ".gnupg", ".aws", ".azure", ".config/gcloud", ".boto", ".oci", ".kube", ".docker"),
    *(".netrc", ".pgpass", ".pg_service.conf", ".my.cnf", ".mylogin.cnf", ".snowflake", ".dbt"),
    *(".git-credentials", ".config/git/credentials", ".config/gh", ".config/glab-cli"),
    *(".npmrc", ".pypirc", ".cargo/credentials.toml", ".gem/credentials", ".m2/settings.xml"),
    *(".vault-token", ".terraform.d", ".terraformrc", ".pulumi", ".databrickscfg", ".fly"),
    *(".config/stripe", ".config/doctl", ".config/rclone", ".config/op", ".password-store"),
    *(".cache/huggingface/token", ".claude/.credentials.json", ".codex/auth.json"),
    *(".local/share/keyrings", "Library/Keychains", ".mozilla", ".config/google-chrome"),
    *(".bash_history", ".zsh_history", ".python_history", ".psql_history"),
    *("/run/secrets", "/var/run/secrets", "/etc/shadow", "/etc/ssl/private"),
]
# Git's objects hold the tasks, and its settings may hold a token.
_IN_GIT = ("objects", "config")
_NEARBY_DEPTH, _MAX_NEARBY_FOLDERS, _MAX_PROJECT_FOLDERS = 3, 2000, 100_000
_SOURCE = re.compile(r".*\.(py|[cm]?[jt]sx?|go|java|kt|cs|rb|rs|toml|txt)|package\.json")
_MAX_SOURCE_CHARACTERS = 2**20


def secrets_around(root: Path) -> list[str]:
    """Return the secrets in a project, in its repository, and in the folders around those."""
    top = repository_of(root)
    found = [*_secrets_in(root, sys.maxsize, _MAX_PROJECT_FOLDERS)]
    if top != root:
        found += _secrets_in(top, sys.maxsize, _MAX_PROJECT_FOLDERS // 5)
    nearby = [(top.parent, _NEARBY_DEPTH), (Path(os.path.expanduser("~")), _NEARBY_DEPTH)]
    for folder, depth in {*nearby, *((above, 1) for above in root.parents)}:
        found += filter(os.path.isfile, _secrets_in(folder, depth, _MAX_NEARBY_FOLDERS))
    return list(dict.fromkeys(found))


def found_in_source(root: Path, pattern: str) -> Iterator[str]:
    """Yield a pattern's matches in a project's source and in its lists of dependencies."""
    for entry in _entries(root, sys.maxsize, _MAX_NEARBY_FOLDERS):
        if _SOURCE.fullmatch(entry.name) and entry.is_file():
            with suppress(OSError), open(entry, encoding="utf-8", errors="replace") as file:
                yield from re.findall(pattern, file.read(_MAX_SOURCE_CHARACTERS))


def _secrets_in(top: Path, depth: int, max_folders: int) -> Iterator[str]:
    """Yield the .env files and the like in a folder, and its stores, tasks and Git objects."""
    for entry in _entries(top, depth, max_folders):
        if entry.name == ".afterrun" or entry.path.endswith("/evals/tasks"):
            yield entry.path
        elif entry.name == ".git":
            yield from (os.path.join(entry.path, name) for name in _IN_GIT)
        elif (DOTENV.fullmatch(entry.name) or entry.name in _OTHER_SECRETS) and not entry.is_dir():
            yield entry.path


def _entries(top: Path, depth: int, max_folders: int) -> Iterator[os.DirEntry[str]]:
    """Yield what is in a folder, the nearest first, without going into installed libraries."""
    waiting = deque([(str(top), depth)])
    while waiting and (max_folders := max_folders - 1):
        folder, depth = waiting.popleft()
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                yield entry
                is_folder = depth > 1 and entry.is_dir(follow_symlinks=False)
                if (
                    is_folder
                    and entry.path not in ("/proc", "/sys")
                    and not is_installed(entry.path)
                ):
                    waiting.append((entry.path, depth - 1))


def without(hidden: Iterable[str], shown: list[str], needed: list[str]) -> Iterator[str]:
    """Yield the hidden paths that exist, leaving out those that must be readable.

    Only naming a path or something in it makes it readable: naming a folder above it does not.
    """
    for path in filter(os.path.exists, hidden):
        if path in shown or path in needed:
            continue
        if any(is_within(one, path) for one in (*shown, *needed)):
            with suppress(OSError):
                inside = [os.path.join(path, name) for name in os.listdir(path)]
                yield from without([p for p in inside if not os.path.islink(p)], shown, needed)
        else:
            yield path
