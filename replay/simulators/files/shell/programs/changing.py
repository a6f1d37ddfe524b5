"""Programs that change files: cp, mv, rm, mkdir, rmdir, touch and tee."""

import errno
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager

from afterrun.replay.simulators.files.shell.process import Options, Process, has_suffix, options_of
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.tree import NotKnown, is_within, join


def _options(process: Process, spec: str, least: int = 1) -> Options:
    options = options_of(process, spec)
    if len(options.operands) < least:
        raise Unsupported(f"{process.name} lacks an operand")
    return options


@contextmanager
def _reporting(process: Process, complaint: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        process.fail(f"{complaint}: {process.reason(error, path)}")


def _need_folder_of(process: Process, path: str) -> None:
    """Let a recorded success show that the folder which holds a path is there."""
    if "/" in path.rstrip("/") and process.succeeded:
        process.kind(posixpath.dirname(path.rstrip("/")) + "/")


def rm(process: Process) -> None:
    options = options_of(process, "r|R|recursive f|force")
    if not options.operands and "f" not in options:
        raise Unsupported("rm lacks an operand")
    for path in options.operands:
        key, kind = process.key(path), process.kind(path, is_needed="f" not in options)
        is_special = posixpath.basename(path.rstrip("/")) in ("", ".", "..")
        if is_special or is_within(process.host.session.cwd, key):
            raise Unsupported(f"removing {path} is not implemented")
        may_be_folder = kind in ("unseen", "present") and not has_suffix(path)
        if may_be_folder and not process.succeeded and "r" not in options:
            raise NotKnown(key, "path")
        if kind == "unseen" and "f" not in options:
            # It is gone either way, but rm may have complained.
            process.guess(NotKnown(key, "path"))
        with _reporting(process, f"cannot remove '{path}'", path):
            is_optional = "f" in options or kind == "unseen"
            process.tree.delete(key, recursive="r" in options, missing_ok=is_optional)


def mkdir(process: Process) -> None:
    options = _options(process, "p|parents")
    for path in options.operands:
        key, has_parents = process.key(path), "p" in options
        if process.succeeded and not has_parents and process.tree.node(key).kind == "unseen":
            _need_folder_of(process, path)
            process.tree.learn_kind(key, "absent")
        with _reporting(process, f"cannot create directory '{path}'", path):
            process.tree.mkdir(key, parents=has_parents, exist_ok=has_parents)
    process.is_estimate |= bool(process.status)  # the quotes depend on the locale


def rmdir(process: Process) -> None:
    for path in _options(process, "").operands:
        key = process.key(path)
        if is_within(process.host.session.cwd, key):
            raise Unsupported(f"removing {path} is not implemented")
        if process.succeeded and process.kind(path) in ("folder", "present"):
            process.tree.learn_names(key, {})
        with _reporting(process, f"failed to remove '{path}'", path):
            process.tree.rmdir(key)


def touch(process: Process) -> None:
    for path in _options(process, "").operands:
        kind = process.kind(path, is_needed=False)
        if path.endswith("/") and kind != "folder":
            raise Unsupported(f"{path} is not known to be a folder")
        _need_folder_of(process, path)
        with _reporting(process, f"cannot touch '{path}'", path):
            if kind in ("absent", "unseen"):
                process.tree.append(process.key(path), "")


def tee(process: Process) -> None:
    options = options_of(process, "a|append")
    text = process.read_stdin()
    process.needs_order()
    for path in (one for one in options.operands if one != "/dev/null"):
        _need_folder_of(process, path)
        with _reporting(process, path, path):
            (process.tree.append if "a" in options else process.tree.write)(process.key(path), text)
            if process.doubt or process.is_estimate:
                process.tree.forget(process.key(path))
    process.write(text)


def copy_or_move(process: Process) -> None:
    is_move = process.name == "mv"
    spec = "f|force" if is_move else "f|force r|R|recursive a|archive p"
    options = _options(process, spec, least=2)
    *sources, target = options.operands
    if sources[1:] or target.endswith("/"):
        process.kind(f"{target.rstrip('/')}/")
    there = process.kind(target, is_needed=False)
    if there in ("unseen", "present") and not has_suffix(target):
        raise NotKnown(process.key(target), "path")
    if there != "folder" and (sources[1:] or target.endswith("/")):
        raise Unsupported(f"{target} is not a folder")
    for source in sources:
        name = posixpath.basename(source.rstrip("/"))
        path = posixpath.join(target, name) if there == "folder" else target
        kind, old, new = process.kind(source), process.key(source), process.key(path)
        is_recursive = is_move or bool(options.last_of("r", "a"))
        if kind == "unseen" or (kind == "present" and not (is_recursive or process.succeeded)):
            raise NotKnown(old, "path")
        if kind == "absent":
            process.fail(f"cannot stat '{source}': {process.missing(source)}")
        elif kind == "folder" and not is_recursive:
            process.fail(f"-r not specified; omitting directory '{source}'")
        elif is_within(new, old) or (is_move and is_within(process.host.session.cwd, old)):
            raise Unsupported(f"{process.name} of {source} onto itself is not implemented")
        elif name == ".." or (is_move and name == "."):
            raise Unsupported(f"{process.name} of {source} is not implemented")
        else:
            _need_folder_of(process, path)
            try:
                _transfer(process, old, new, is_move)
            except OSError as error:
                if error.errno != errno.ENOENT or kind == "folder":
                    raise Unsupported(f"this failure of {process.name} is not known") from None
                what = f"move '{source}' to" if is_move else "create regular file"
                process.fail(f"cannot {what} '{path}': {process.reason(error, source + path)}")


def _transfer(process: Process, old: str, new: str, is_move: bool) -> None:
    tree = process.tree
    process.host.budget.step(1 + len(tree.written) // 10)
    source, target = tree.node(old), tree.node(new)
    if source.kind == "folder" and target.kind in ("unseen", "present"):
        raise NotKnown(new, "path")
    if is_move:
        tree.move(old, new)
    elif source.kind == target.kind == "folder":
        for name in tree.names(old):
            _transfer(process, join(old, name), join(new, name), is_move)
    else:
        tree.copy(old, new)
