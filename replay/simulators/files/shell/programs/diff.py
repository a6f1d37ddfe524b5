"""diff and cmp, for two files."""

from difflib import SequenceMatcher, unified_diff

from afterrun.replay.simulators.files.shell.process import Process, lines_with_ends, options_of
from afterrun.replay.simulators.files.shell.script import Unsupported

_MAX_LINES = 5000


def diff(process: Process) -> None:
    is_cmp = process.name == "cmp"
    options = options_of(process, "s|silent|quiet" if is_cmp else "u|unified q|brief")
    if len(options.operands) != 2 or (is_cmp and "s" not in options):
        raise Unsupported(f"this use of {process.name} is not implemented")
    if is_cmp and "absent" in map(process.kind, options.operands):
        process.status = 2
        return
    texts = [text for _, text in process.inputs(options.operands, status=2)]
    process.needs_order()
    if process.status or texts[0] == texts[1]:
        return
    process.status = 1
    if options.last_of("q", "s"):
        process.write("" if is_cmp else "Files {} and {} differ\n".format(*options.operands))
        return
    old, new = map(lines_with_ends, texts)
    if len(old) + len(new) > _MAX_LINES:
        raise Unsupported("the files are too long to compare")
    process.host.budget.step(len(old) * len(new) // 1000)
    # Where there are several shortest differences, GNU's may be another. It also prints times.
    process.guess(Unsupported("the real diff may show the same difference in another way"))
    one, other = options.operands
    lines = unified_diff(old, new, one, other) if "u" in options else _normal(old, new)
    for line in lines:
        process.write(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")


def _normal(old: list[str], new: list[str]) -> list[str]:
    def span(start: int, end: int) -> str:
        return f"{start + 1},{end}" if end > start + 1 else str(end)

    lines = []
    for change, a, b, c, d in SequenceMatcher(None, old, new).get_opcodes():
        if letter := {"replace": "c", "delete": "d", "insert": "a"}.get(change):
            lines += [f"{span(a, b)}{letter}{span(c, d)}\n", *(f"< {line}" for line in old[a:b])]
            lines += ["---\n"] * (letter == "c") + [f"> {line}" for line in new[c:d]]
    return lines
