"""Programs that print or filter text: cat, head, tail, wc, sort, uniq, cut, tr, nl and others."""

import posixpath
import re
import string
from itertools import groupby

from afterrun.replay.simulators.files.shell.process import (
    Options,
    Process,
    lines_with_ends,
    number,
    options_of,
    read_options,
)
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.shell.words import unescape
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import NotKnown

_TR_CLASSES = {
    "[:upper:]": string.ascii_uppercase,
    "[:lower:]": string.ascii_lowercase,
    "[:digit:]": string.digits,
    "[:space:]": "\t\n\v\f\r ",
    "[:blank:]": "\t ",
    "[:punct:]": string.punctuation,
}


def cat(process: Process) -> None:
    options = options_of(process, "n|number A|show-all")
    target = process.stdout.file
    if target is not None and any(process.key(p) == target for p in options.operands if p != "-"):
        raise Unsupported("cat reads the file that it writes")
    text = "".join(text for _, text in process.inputs(options.operands))
    if "A" in options:
        process.needs_gnu()
        text = re.sub(r"[^\n -~]", lambda c: f"^{chr(ord(c[0]) ^ 64)}", _ascii(text))
        text = text.replace("\n", "$\n")
    if "n" in options:
        process.needs_order()
        text = "".join(f"{at:6}\t{line}" for at, line in enumerate(lines_with_ends(text), 1))
    process.write(text)


def end_options(name: str, args: list[str]) -> Options:
    """Read the options of head or tail, which also take a count like `-5`."""
    if args and re.fullmatch(r"-\d+", args[0]):
        args = ["-n", args[0][1:], *args[1:]]
    return read_options(name, args, "n|lines= c|bytes= q|quiet")


def head_or_tail(process: Process) -> None:
    options = end_options(process.name, process.args)
    unit = options.last_of("n", "c") or "n"
    count = options.get(unit, "10")
    size = abs(number(count))
    if process.name == "head":
        part = slice(-size or None) if count[0] == "-" else slice(size)
    else:
        part = slice(max(size - 1, 0), None) if count[0] == "+" else slice(-size, None)
        part = part if size or count[0] == "+" else slice(0)
    if options.operands[1:] and process.name == "tail" and re.match(r"-\d", process.args[0]):
        raise Unsupported("tail with a bare count and several files is not implemented")
    if process.name == "tail" and not size and count[0] != "+":
        raise Unsupported("tail with a count of 0 is not implemented")
    if process.name == "head" and unit == "n" and count[0] != "-" and len(options.operands) == 1:
        shown = known_lines(process, options.operands[0], 1, size)
        if shown is not None:
            process.write_lines(shown)
            return
    inputs = process.inputs(options.operands, "cannot open '{}' for reading")
    for at, (path, text) in enumerate(inputs):
        if options.operands[1:] and "q" not in options:
            process.write(
                "\n" * bool(at) + f"==> {'standard input' if path == '-' else path} <==\n"
            )
        kept = "".join(lines_with_ends(text)[part]) if unit == "n" else _ascii(text)[part]
        if kept != text:
            process.needs_order()
        process.write(kept)


def known_lines(process: Process, path: str, first: int, last: int) -> list[str] | None:
    """Return these lines of an unread file, if a trace showed them all."""
    if path in ("-", "/dev/null") or last < first:
        return None
    node = process.tree.node(process.key(path))
    wanted = range(first, last + 1)
    if node.text is not None or not all(at in node.lines for at in wanted):
        return None
    return [node.lines[at] for at in wanted]


def wc(process: Process) -> None:
    options = options_of(process, "l|lines w|words c|bytes")
    columns = [name for name in "lwc" if name in options] or list("lwc")
    paths, rows, size = options.operands, [], 0
    for path, text in process.inputs(paths):
        data = text.encode(errors="replace")
        counts = {"l": text.count("\n"), "w": len(data.split()), "c": len(data)}
        if "w" in columns and not text.isascii():
            process.guess(Unsupported("the count of words depends on the locale"))
        rows.append(([counts[name] for name in columns], f" {path}" if paths else ""))
        size += len(data)
    is_piped = (not paths or "-" in paths) and not (process.stdin and process.stdin.file)
    width = max(len(str(size)), 7 if is_piped or "/dev/null" in paths else 1)
    width = 1 if len(columns) == 1 and len(paths) < 2 else width
    if paths[1:]:
        rows.append(([sum(row[at] for row, _ in rows) for at in range(len(columns))], " total"))
    process.write_lines(" ".join(f"{n:{width}}" for n in row) + name for row, name in rows)
    process.is_unordered = False
    process.needs_gnu()


def sort(process: Process) -> None:
    spec = "r|reverse n|numeric-sort u|unique f|ignore-case s|stable k|key= t|field-separator="
    options = options_of(process, spec)
    separator = options.get("t")
    if len(separator) != ("t" in options):
        raise Unsupported("sort needs a separator of one character")
    texts = [text for _, text in process.inputs(options.operands, "cannot read: {}", 2)]
    if process.status:
        process.estimate()
        return
    lines = [line for text in texts for line in lines_of(text)]
    own = "".join(flag for flag in "rnf" if flag in options)
    keys = [_sort_key(key, own) for key in options.all("k") or ["1"]]
    process.host.budget.step(len(lines) * len(keys) // 10)

    def value(line: str, first: int, last: int | None, flags: str) -> str | float:
        fields = line.split(separator) if separator else re.findall(r"[ \t]*[^ \t]+|[ \t]+", line)
        text = separator.join(fields[first - 1 : last])
        if "n" not in flags:
            return text.upper() if "f" in flags else text
        found = re.match(r"[ \t]*(-?(?:[0-9]+\.?[0-9]*|\.[0-9]+))", text)
        return float(found[1]) if found else 0.0

    if "u" in options or "s" in options:
        if "k" in options or own.strip("r"):
            process.needs_order()
    else:
        lines.sort(reverse="r" in options)
    for key in reversed(keys):
        lines.sort(key=lambda line, key=key: value(line, *key), reverse="r" in key[2])  # type: ignore[misc]
    ties = [list(same) for _, same in groupby(lines, lambda one: [value(one, *k) for k in keys])]
    compared = [sorted(str(value(one, *k)) for one in lines) for k in keys if "n" not in k[2]]
    # Another locale may give the same lines in another order.
    process.is_unordered = not all(map(process.sorts_plainly, [*compared, *map(sorted, ties)]))
    process.write_lines([same[0] for same in ties] if "u" in options else lines)


def _sort_key(key: str, own: str) -> tuple[int, int | None, str]:
    if not (found := re.fullmatch(r"([1-9]\d{0,3})([rnf]*)(?:,([1-9]\d{0,3})([rnf]*))?", key)):
        raise Unsupported(f"sort -k {key[:20]} is not implemented")
    return int(found[1]), int(found[3]) if found[3] else None, found[2] + (found[4] or "") or own


def uniq(process: Process) -> None:
    options = options_of(process, "c|count d|repeated u|unique")
    if options.operands[1:]:
        raise Unsupported("uniq with an output file is not implemented")
    for _, text in process.inputs(options.operands):
        process.needs_order()
        for line, same in groupby(lines_of(text)):
            count = len(list(same))
            if ("u" if count > 1 else "d") not in options:
                process.write(f"{count:7} {line}\n" if "c" in options else f"{line}\n")
    if "c" in options:
        process.needs_gnu()


def cut(process: Process) -> None:
    options = options_of(process, "d|delimiter= f|fields= c|characters= s|only-delimited")
    delimiter, by_field = options.get("d", "\t"), "f" in options
    ranges = []
    for item in options.get("f" if by_field else "c").split(","):
        first, dash, last = item.partition("-")
        ranges.append((number(first or "1"), number(last or "9" * 9) if dash else number(first)))
    is_mixed = "c" in options and len(options.given) > 1
    if is_mixed or len(delimiter) != 1 or any(not 0 < low <= high for low, high in ranges):
        raise Unsupported("this use of cut is not implemented")
    for _, text in process.inputs(options.operands):
        for line in lines_of(text):
            process.host.budget.step(len(ranges) * (1 + len(line) // 1000))
            items = line.split(delimiter) if by_field else list(_ascii(line))
            kept = [x for at, x in enumerate(items, 1) if any(a <= at <= b for a, b in ranges)]
            if not by_field or items[1:]:
                process.write((delimiter if by_field else "").join(kept) + "\n")
            elif "s" not in options:
                process.write(f"{line}\n")


def tr(process: Process) -> None:
    options = options_of(process, "d|delete s|squeeze-repeats", in_order=True)
    sets = [_tr_set(text) for text in options.operands]
    counts = (1,) if "d" in options else (1, 2) if "s" in options else (2,)
    if len(sets) not in counts or not all(sets) or ("d" in options and "s" in options):
        raise Unsupported("this use of tr is not implemented")
    text = process.read_stdin()
    process.needs_order()
    if "d" in options:
        text = text.translate(dict.fromkeys(map(ord, sets[0])))
    elif sets[1:]:
        size = len(sets[0])
        text = text.translate(str.maketrans(sets[0], sets[1].ljust(size, sets[1][-1])[:size]))
    process.write(re.sub(rf"([{re.escape(sets[-1])}])\1+", r"\1", text) if "s" in options else text)


def _tr_set(text: str) -> str:
    found = ""
    for item in re.findall(r"\[:\w+:\]|.-.|.", _ascii(unescape(text)), re.DOTALL):
        is_range = len(item) == 3
        if (item not in _TR_CLASSES and item[3:]) or (is_range and item[0] > item[2]):
            raise Unsupported(f"{item} in tr is not implemented")
        span = range(ord(item[0]), ord(item[-1]) + 1)
        found += _TR_CLASSES.get(item) or "".join(map(chr, span))
    if re.search(r"\\[^\\nrt]|\[.\*|\[=", text):
        raise Unsupported(f"{text[:20]} in tr is not implemented")
    return found


def nl(process: Process) -> None:
    options = options_of(process, "b|body-numbering= w|number-width= s|number-separator=")
    style, separator, width = options.get("b", "t"), options.get("s", "\t"), options.get("w", "6")
    if style not in ("a", "t") or not 0 < number(width) < 100:
        raise Unsupported("this use of nl is not implemented")
    count = 0
    for _, text in process.inputs(options.operands):
        process.needs_order()
        for line in lines_of(text):
            if re.fullmatch(r"(\\:)+", line):
                raise Unsupported("sections in nl are not implemented")
            count += (is_numbered := bool(line) or style == "a")
            label = f"{count:{int(width)}}{separator}"
            process.write(f"{label if is_numbered else ' ' * len(label)}{line}\n")


def tac(process: Process) -> None:
    for _, text in process.inputs(
        options_of(process, "").operands, "failed to open '{}' for reading"
    ):
        process.write("".join(reversed(lines_with_ends(text))))


def seq(process: Process) -> None:
    numbers = list(map(number, process.args))
    step = numbers[1] if len(numbers) == 3 else 1
    if not 0 < len(numbers) < 4 or not step:
        raise Unsupported("this use of seq is not implemented")
    values = range(numbers[0] if numbers[1:] else 1, numbers[-1] + (1 if step > 0 else -1), step)
    process.host.budget.step(len(values))
    process.write_lines(map(str, values))


def basename(process: Process) -> None:
    operands = options_of(process, "", in_order=True).operands
    if len(operands) not in (1, 2):
        raise Unsupported("this use of basename is not implemented")
    name = posixpath.basename(operands[0].rstrip("/")) or operands[0][:1]
    process.write_lines([name.removesuffix("".join(operands[1:])) or name])


def dirname(process: Process) -> None:
    if not (paths := options_of(process, "").operands):
        raise Unsupported("dirname lacks its operand")
    for path in paths:
        process.write_lines([posixpath.dirname(path.rstrip("/") or path) or "."])


def realpath(process: Process) -> None:
    for path in options_of(process, "").operands or [""]:
        if process.kind(path) in ("absent", "unseen"):
            raise NotKnown(process.key(path), "path")
        process.write_lines([process.tree.absolute(process.key(path))])


def _ascii(text: str) -> str:
    if not text.isascii():
        raise Unsupported("working on the bytes of text that is not ASCII is not implemented")
    return text
