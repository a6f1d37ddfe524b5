"""The state of the project's git repository."""

import hashlib
import subprocess
from pathlib import Path


def git_state(root: Path) -> tuple[str | None, str | None]:
    """The commit, and a digest of the changes to tracked files. None for what there is not."""
    commit = _git(root, "rev-parse", "--verify", "HEAD").decode().strip()
    changes = _git(root, "diff", "--no-ext-diff", "HEAD") if commit else b""
    return commit or None, hashlib.sha256(changes).hexdigest()[:8] if changes else None


def _git(root: Path, *words: str) -> bytes:
    try:
        done = subprocess.run(["git", *words], cwd=root, capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout if done.returncode == 0 else b""
