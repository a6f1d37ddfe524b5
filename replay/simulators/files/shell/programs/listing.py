"""ls and find."""

import posixpath
from collections.abc import Callable

from afterrun.replay.simulators.files.shell.patterns import glob_matches
from afterrun.replay.simulators.files.shell.process import Process, number, options_of
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.tree import MAX_PATH, Listed, NotKnown

LS_OPTIONS = "1 a|all A|almost-all l h p F d|directory R|recursive r|reverse t"
_NOMINAL_SIZE = 1024


def ls(process: Process) -> None:
    options = options_of(process, LS_OPTIONS)
    paths = options.operands or ["."]
    hidden = options.last_of("a", "A")
    if options.last_of("l", "t"):
        process.guess(Unsupported("the owners, modes and times of files are not known"))

    def ordered(names: list[str]) -> list[str]:
        process.is_unordered |= not process.sorts_plainly(sorted(names))
        return sorted(names, reverse="r" in options)

    def shown(name: str, path: str) -> str:
        if not options.last_of("l", "p", "F"):
            return name
        if (kind := process.kind(path)) == "present" or ("F" in options and name.endswith(".sh")):
            process.guess(NotKnown(process.key(path), "path"))
        is_folder = kind in ("folder", "present")
        name += "/" * (is_folder and bool(options.last_of("p", "F")))
        text = process.tree.node(process.key(path)).text
        size = 4096 if is_folder else _NOMINAL_SIZE if text is None else len(text)
        mode = "drwxr-xr-x 2" if is_folder else "-rw-r--r-- 1"
        return f"{mode} user user {size:4} Jan  1 00:00 {name}" if "l" in options else name

    def show_folder(path: str, is_first: bool) -> None:
        process.tree.names(process.key(path), Listed.FILES)
        names = process.children(path, Listed.ALL if hidden else Listed.VISIBLE)
        if paths[1:] or "R" in options:
            process.write("\n" * (not is_first) + f"{path}:\n")
        process.write(f"total {4 * len(names)}\n" * ("l" in options))
        for name in ordered([".", ".."] * (hidden == "a") + names):
            process.write_lines(
                [shown(name, posixpath.join(path, name) if name in names else path)]
            )
        for name in ordered(names) if "R" in options else []:
            if process.known_kind(child := posixpath.join(path, name)) == "folder":
                show_folder(child, is_first=False)

    files, folders = list[str](), list[str]()
    for path in paths:
        kind = process.kind(path) if "d" in options else process.known_kind(path)
        if kind == "unseen":
            raise NotKnown(process.key(path), "path")
        if kind == "absent":
            process.fail(f"cannot access '{path}': {process.missing(path)}", 2)
        else:
            (folders if kind == "folder" and "d" not in options else files).append(path)
    process.write_lines(shown(path, path) for path in ordered(files))
    for at, path in enumerate(ordered(folders)):
        show_folder(path, is_first=not at and not files)


_Test = Callable[[str], bool]


class Find:
    """A `find` command: its starting points, and its expression as a function of a path."""

    def __init__(self, process: Process) -> None:
        self._process = process
        args = process.args
        count = next((at for at, word in enumerate(args) if word[:1] in "-(!"), len(args))
        self.starts, self._rest = args[:count] or ["."], args[count:][::-1]
        self.min_depth, self.max_depth = 0, 200
        self.used: list[str] = []
        """The tests, actions and operators of the expression."""
        self._pruned: set[str] = set()
        self._batches: list[tuple[list[str], list[str]]] = []
        self._printed = 0
        self.test = self._either() if self._rest else lambda path: True
        if self._rest:
            raise Unsupported(f"find {self._rest[-1][:20]} is not understood")

    def run(self) -> None:
        process = self._process
        for start in self.starts:
            if (kind := process.kind(start)) == "unseen":
                raise NotKnown(process.key(start), "path")
            if kind == "absent":
                process.fail(f"'{start}': {process.missing(start)}")
                process.estimate()  # the quotes depend on the locale
            else:
                self._visit(start, 0)
        for words, paths in self._batches:
            if paths and self._spawn(words + paths):
                process.status = 1
        process.is_unordered |= self._printed > 1
        if process.doubt and not self._printed:
            raise process.doubt  # finding nothing in what is known would pass for "not found"

    def _visit(self, path: str, depth: int) -> None:
        process, is_bottom_up = self._process, "-delete" in self.used
        kind = process.kind(path)
        if not is_bottom_up:
            self._apply(path, depth)
        if depth < self.max_depth and path not in self._pruned:
            if kind == "present":
                process.guess(NotKnown(process.key(path), "path"))
            elif kind == "folder" and process.kind(path) != "folder":
                raise Unsupported("find goes into a folder that it removed")
            elif kind == "folder":
                is_narrow = "-type f" in self.used and not {"-o", "!"} & set(self.used)
                need = Listed.FILES | Listed.HIDDEN if is_narrow else Listed.ALL
                for name in process.children(path, need):
                    self._visit(posixpath.join(path, name), depth + 1)
        if is_bottom_up:
            self._apply(path, depth)

    def _apply(self, path: str, depth: int) -> None:
        has_action = {"-print", "-print0", "-exec", "-delete"} & set(self.used)
        if depth >= self.min_depth and self.test(path) and not has_action:
            self._print(f"{path}\n")

    def _either(self) -> _Test:
        tests = [self._both()]
        while self._skip("-o", "-or"):
            self.used.append("-o")
            tests.append(self._both())
        return lambda path: any(test(path) for test in tests)

    def _both(self) -> _Test:
        tests = [self._primary()]
        while self._rest and self._rest[-1] not in ("-o", "-or", ")"):
            self._skip("-a", "-and")
            tests.append(self._primary())
        return lambda path: all(test(path) for test in tests)

    def _primary(self) -> _Test:
        word, process = self._next(), self._process
        self.used.append("!" if word == "-not" else word)
        if word in ("!", "-not"):
            negated = self._primary()
            return lambda path: not negated(path)
        if word == "(":
            inner = self._either()
            if self._skip(")"):
                return inner
        elif word in ("-name", "-iname"):
            glob, ignore_case = self._next(), word == "-iname"
            return lambda p: glob_matches(glob, posixpath.basename(p.rstrip("/")), ignore_case)
        elif word in ("-path", "-wholename"):
            glob = self._next()
            return lambda path: glob_matches(glob, path)
        elif word == "-type" and (letter := self._next()) in ("f", "d"):
            self.used[-1] += f" {letter}"
            return lambda path: self._kind(path) == ("file" if letter == "f" else "folder")
        elif word in ("-maxdepth", "-mindepth") and (depth := number(self._next())) >= 0:
            self.max_depth = min(depth, 200) if word == "-maxdepth" else self.max_depth
            self.min_depth = depth if word == "-mindepth" else self.min_depth
            return lambda path: True
        elif word in ("-print", "-print0"):
            return lambda path: self._print(path + ("\n" if word == "-print" else "\0"))
        elif word == "-empty":
            tree, key = process.tree, process.key
            return lambda p: not (tree.names if self._kind(p) == "folder" else tree.read)(key(p))
        elif word in ("-prune", "-delete") and not {"-prune", "-delete"} <= set(self.used):
            return self._prune if word == "-prune" else self._delete
        elif word == "-exec":
            return self._exec()
        raise Unsupported(f"find {word[:20]} is not implemented")

    def _exec(self) -> _Test:
        words = [self._next()]
        while (word := self._next()) != ";" and (word != "+" or words[-1] != "{}"):
            words.append(word)
        if word == ";":
            self._process.host.budget.produce(MAX_PATH * "".join(words).count("{}"))
            return lambda path: not self._spawn([one.replace("{}", path) for one in words])
        paths: list[str] = []
        self._batches.append((words[:-1], paths))

        def collect(path: str) -> bool:
            paths.append(path)
            self._printed += 1
            return True

        return collect

    def _spawn(self, words: list[str]) -> int:
        self._printed += not self._batches
        return self._process.host.spawn(self._process, words)

    def _kind(self, path: str) -> str:
        if (kind := self._process.kind(path)) == "present":
            self._process.guess(NotKnown(self._process.key(path), "path"))
        return kind

    def _print(self, text: str) -> bool:
        self._printed += 1
        self._process.write(text)
        return True

    def _prune(self, path: str) -> bool:
        self._pruned.add(path)
        return True

    def _delete(self, path: str) -> bool:
        tree, key = self._process.tree, self._process.key(path)
        if path != ".":
            (tree.rmdir if self._process.known_kind(path) == "folder" else tree.delete)(key)
        return True

    def _skip(self, *words: str) -> bool:
        return bool(self._rest and self._rest[-1] in words and self._rest.pop())

    def _next(self) -> str:
        if not self._rest:
            raise Unsupported("its find expression is incomplete")
        return self._rest.pop()


def find(process: Process) -> None:
    Find(process).run()
