"""How a shell tool words its results: finding the form of one, reading it, and writing another.

A form is a result in which `{stdout}`, `{stderr}`, `{output}` (both) and `{code}` stand for what
the command gave, `{command}` for the command, and `{unknown}` for anything else that varies. Text
has a form for each choice of streams that were empty, since tools often leave their labels out.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall, reply_of
from afterrun.model.values import Json, as_text, dump_json
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.files.texts import output_is_cut

_FIELD = re.compile(r"\{(stdout|stderr|output|code|command|unknown)\}")
_STREAMS = ("stdout", "stderr", "output")
_KEYS = {
    "stdout": re.compile(r"(std_?)out(put)?|out", re.I),
    "stderr": re.compile(r"(std_?)?err(or)?", re.I),
    "output": re.compile(r"(\w+_)?(output|result|text|content|observation|logs?)", re.I),
    "code": re.compile(r"(exit|return|status)?_?(code|status)|rc|exit", re.I),
}
_CODE = re.compile(
    r"(?i)(?:\b(?:exit(?:ed)?|return(?:ed)?)(?: with)?(?: non-zero)?(?: exit)?"
    r"[ _-]?(?:code|status)?|\brc|\bstatus)[ :=>(]{1,3}(-?\d{1,3})(?!\.?\w)"
)
_CODE_LINE = re.compile(
    rf"(?i)[\[(<-]*+ ?(?:(?:error|the|process|command|failed|finished|completed|succeeded|with"
    rf"|successfully|\{{command\}}|script|execution)[ :'`.,(]{{1,4}})*{_CODE.pattern[4:]}"
    r"(?:</\w+>)?[.\]):> -]*+"
)
_LABEL = re.compile(
    r"(?im)^(?:<(stdout|stderr|output)>\n?|[\[=#* -]{0,5}(stdout|stderr|output|errors?)"
    r"(?::\**[ \n]?|\][ \n]|[ =-]{2,5}\n))"
)
_NOTE = re.compile(
    r"(?i)[\[(<]?(?:(?:wall|execution|elapsed) time|duration|chunk id|original token count"
    r"|(?:current |working )*directory|cwd|python interpreter|signal|background pids"
    r"|process group pgid): ([^\n\])]*)[\])]?"
)
_NOTHING = re.compile(
    r"(?i)\s*(?:[(<\[](?:empty|none)[)>\]]"
    r"|[^\n:]{0,70}\b(?:no|not produce any) output[^\n]{0,20})\s*"
)
ERROR_LINE = re.compile(
    r"(?m)^(?:/[\w/]+/)?(?:(?:ba|z|da)?sh|cat|ls|head|tail|wc|[ef]?grep|rg|find|sed|sort|cut|nl|tee"
    r"|mv|cp|rm|mkdir|rmdir|touch|diff|xargs|awk|cd|uniq|tr|tac|python3?|git|node): "
    r"[^\n]*(?:: |cannot|can't|invalid|unrecogni|missing|omitting|not found)[^\n]*\n?"
)
_MAX_FORM = 400
_MAX_FORMS = 6


@dataclass
class Reply:
    """What a recorded result says that its command gave."""

    stdout: str = ""
    stderr: str = ""
    code: int | None = None
    has_failed: bool = False
    is_cut: bool = False
    """Whether a part of the output may be missing."""
    parsed: Json = None
    """The output as a value, if it was JSON and only that value was stored."""


def _is_envelope(value: Json) -> bool:
    """Return whether a value is the tool's own object, and not JSON that a command printed."""
    if not isinstance(value, dict):
        return False
    kinds = {kind for key in value for kind, name in _KEYS.items() if name.fullmatch(key)}
    return "stdout" in kinds or ("output" in kinds and len(value) < 9)


# Finding forms


class _Finder:
    """Finds the form of one result from the labels that tools commonly use."""

    def __init__(self, command: str, frame: tuple[str, str] = ("", "")) -> None:
        self._command, self._frame = command, frame
        self.values: dict[str, str] = {}
        self.newlines: int | None = None
        """How many newlines followed the standard output."""

    def form(self, value: Json, key: str = "output") -> Json:
        if isinstance(value, dict):
            return {name: self.form(item, name) for name, item in value.items()}
        kind = next((kind for kind, name in _KEYS.items() if name.fullmatch(key)), None)
        if kind == "code" and type(value) is int:
            self.values["code"] = str(value)
            return "{code}"
        if kind == "output" and isinstance(value, str):
            text = self.text_form(value)
            return "{output}" if key != "output" and not text else text
        if kind in ("stdout", "stderr") and isinstance(value, str):
            self.values[kind] = "" if _NOTHING.fullmatch(value) else value
            self.newlines = _newlines(value) if kind == "stdout" and value else self.newlines
            return f"{{{kind}}}"
        if value == self._command:
            return "{command}"
        is_word = isinstance(value, str) and re.fullmatch(r"[a-z_]{0,12}", value)
        is_fixed = (is_word and key in ("status", "type")) or value in (None, True, False, "", [])
        return value if is_fixed and not isinstance(value, float) else "{unknown}"

    def text_form(self, text: str) -> str:
        head, body, tail = self._edges(text)
        labels = list(_LABEL.finditer(body))
        if head + tail == "" and not any("std" in one[0].lower() for one in labels):
            labels = [one for one in labels[:1] if one.start() == 0 and ERROR_LINE.search(body[7:])]
            labels = labels or list(re.finditer(r"\A(Error): (?=\w+: )", body))
        named: dict[str, re.Match[str]] = {}
        for label in labels:
            name = "stderr" if "err" in label[0].lower() else "stdout"
            if "std" in label[0].lower() or not label.start() or named:
                named.setdefault(name, label)
        starts = [label.start() for label in named.values()]
        form = self._section("", body[: min(starts, default=len(body))], bool(named))
        for (name, label), end in zip(named.items(), [*starts[1:], len(body)], strict=False):
            content = body[label.end() : end]
            closing = re.search(r"</(?:stdout|stderr|output)>\s*\Z", content)
            content = content[: closing.start()] if closing else content
            name = name if "std" in label[0].lower() or name == "stderr" else ""
            form += label[0] + self._section(name, content, False) + (closing[0] if closing else "")
        return head + form + tail

    def _edges(self, text: str) -> tuple[str, str, str]:
        """Split off the lines at both ends that are the tool's, as parts of a form."""
        before, after = self._frame
        lines = text.removeprefix(before).removesuffix(after).split("\n")
        head = before if text.startswith(before) else ""
        tail = after if text.endswith(after) else ""
        while lines and (own := self._own_line(lines[0], is_first=True)) is not None:
            del lines[0]
            head += own + "\n" * bool(lines)
            while lines[1:] and not lines[0]:
                head, lines = f"{head}\n", lines[1:]
        while any(lines):
            at = max(at for at, line in enumerate(lines) if line)
            if (own := self._own_line(lines[at], is_first=False)) is None:
                break
            tail, lines = own + "\n" * (len(lines) - at - 1) + tail, [*lines[:at], ""]
        return head, "\n".join(lines), tail

    def _own_line(self, line: str, is_first: bool) -> str | None:
        command = self._command
        if len(line) > 300 + len(command):
            return None
        echoed = re.fullmatch(rf"(?:\$|>|Command:|Running:) {re.escape(command)}", line)
        if echoed and is_first:
            return line.removesuffix(command) + "{command}"
        line = line.replace(f"'{command}'", "'{command}'")
        # A file may well end with `exit 1` or `return 0`, or begin with `status: 3`.
        is_content = re.fullmatch(r"(return|status:?|rc =|exit) \d+", line.strip())
        is_content = None if is_first and line.startswith("exit") else is_content
        if "code" not in self.values and not is_content and (found := _CODE_LINE.fullmatch(line)):
            self.values["code"] = found[1]
            return f"{line[: found.start(1)]}{{code}}{line[found.end(1) :]}"
        if (found := _NOTE.fullmatch(line)) and (line[0] in "[(<" or line[0].isupper()):
            return f"{line[: found.start(1)]}{{unknown}}{line[found.end(1) :]}"
        return line if line == "Error: (none)" else None

    def _section(self, name: str, text: str, is_before_label: bool) -> str:
        if not text.strip("\n") or _NOTHING.fullmatch(text):
            return text
        if not name:
            rest = ERROR_LINE.sub("", text)
            name = "stdout" if is_before_label else "output" if rest.strip() else "stderr"
        count = _newlines(text)
        self.newlines = count if name != "stderr" or self.newlines is None else self.newlines
        self.values[name] = text
        return f"{{{name}}}" + "\n" * (count - 1)


def _newlines(text: str) -> int:
    return len(text) - len(text.rstrip("\n"))


def _frame(texts: list[str]) -> tuple[str, str]:
    """Return the start and the end that the results of different commands all have."""
    if len(set(texts)) < 3:
        return "", ""
    lines = [text.split("\n") for text in texts]
    start = "".join(f"{line}\n" for line in _shared([one[:-1] for one in lines]))
    end = "\n".join(reversed(_shared([one[:0:-1] for one in lines])))
    is_own = not re.search(r"\d|/\w+/|@", start + end) and len(start + end) < 100
    is_labelled = _LABEL.search(start) or re.search("</(stdout|stderr|output)>", end)
    return (start, end) if is_own and not is_labelled else ("", "")


def _shared(lists: list[list[str]]) -> list[str]:
    alike = takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))
    return [items[0] for items in alike]


def learn_wording(calls: list[tuple[str, ToolCall]]) -> dict[str, Json]:
    """Return the settings that say how results are worded, from each command and its call."""
    is_wrapped = 2 * sum(_is_envelope(call.result) for _, call in calls) > len(calls)
    by_program = {c.split()[0]: reply_of(call) for c, call in calls if call.error is None}
    frame = _frame([text for text in by_program.values() if isinstance(text, str)])
    forms: dict[bool, dict[frozenset[str], Counter[str]]] = {False: {}, True: {}}
    values: dict[str, Json] = {}
    ends: Counter[bool] = Counter()
    raises, cuts = False, []
    for command, call in calls:
        shown, finder = reply_of(call), _Finder(command, frame)
        if not isinstance(shown, str) and not (is_wrapped and _is_envelope(shown)):
            continue
        form = finder.form(shown)
        reply = _reply_of(finder.values, call)
        if is_wrapped and isinstance(form, str) and call.error is None:
            continue
        if reply.is_cut:
            cuts.append(len(reply.stdout))
        is_the_tools_own = reply.has_failed and reply.code is None and not reply.stderr
        # With no status shown, an error message proves failure only for a single command.
        is_unsure = reply.has_failed and reply.code is None and call.error is None
        if is_unsure and not re.fullmatch(r"(?:cd \S+ && )?(?!! )[^;|&\n`(]*", command):
            continue
        if reply.is_cut or is_the_tools_own or len(dump_json(form)) > _MAX_FORM:
            continue
        if not reply.has_failed and not reply.stderr and isinstance(form, str):
            form = form.replace("{output}", "{stdout}")
        if finder.newlines is not None and finder.newlines > 1 and not _has_own_text(form):
            form = form.rstrip("\n") if isinstance(form, str) else form
        if finder.newlines is not None:
            # What these print need not end with a newline.
            weight = 1 if re.search(r"\b(cat|printf|head|tail|sed|echo -n)\b", command) else 10
            ends[finder.newlines == 0] += weight
        raises |= call.error is not None
        values[dump_json(form)] = form
        counts = forms[reply.has_failed].setdefault(_streams_in(form), Counter())
        counts[dump_json(form)] += 1
    ok, failed = (
        [values[counts.most_common(1)[0][0]] for counts in forms[which].values()][:_MAX_FORMS]
        for which in (False, True)
    )
    trims = ends[True] > ends[False] and ends[True] > 1
    limit = min(cuts) * 4 // 5 if cuts else None
    return {"ok": ok, "failed": failed, "raises": raises, "trims": trims, "cuts_at": limit}


def _has_own_text(form: Json) -> bool:
    return not isinstance(form, str) or bool(_FIELD.sub("", form).strip())


def _streams_in(form: Json) -> frozenset[str]:
    return frozenset(_FIELD.findall(as_text(form))) & frozenset(_STREAMS)


# Reading results


def read_reply(settings: ShellSettings, command: str, call: ToolCall) -> Reply:
    """Return what a recorded result shows of the command's output and status."""
    shown = reply_of(call)
    is_wrapped = any(isinstance(form, dict) for form in settings.ok + settings.failed)
    if not isinstance(shown, str) and not (is_wrapped and isinstance(shown, dict)):
        return Reply(as_text(shown) + "\n", parsed=shown) if shown is not None else Reply()
    finder = _Finder(command)
    own = finder.form(shown)
    values = finder.values
    # What only looks like the tool's words may have been part of the output.
    is_odd = isinstance(own, str) and _has_own_text(own) and "code" not in values
    # The forms may have been corrected by a person, so they come first.
    forms = [(form, True) for form in settings.failed] + [(form, False) for form in settings.ok]
    for form, has_failed in sorted(forms, key=lambda one: -len(_FIELD.sub("", as_text(one[0])))):
        found = _match(form, shown) if _has_own_text(form) else None
        if found is None or found.get("code") != values.get("code", found.get("code")):
            continue
        if "code" not in found or (found["code"] != "0") == has_failed:
            if values.get("stderr") and "stderr" not in found and values.get("stdout"):
                continue
            values, is_odd = found, False
            break
    reply = _reply_of(values, call)
    reply.is_cut |= is_odd and bool(reply.stdout)
    if settings.trims:
        reply.stdout += "\n" * bool(reply.stdout and not reply.stdout.endswith("\n"))
    return reply


def _match(form: Json, value: Json) -> dict[str, str] | None:
    if isinstance(form, dict):
        if not isinstance(value, dict) or form.keys() != value.keys():
            return None
        parts = [_match(form[key], value[key]) for key in form]
        found = [part for part in parts if part is not None]
        return {k: v for part in found for k, v in part.items()} if parts == found else None
    if not isinstance(form, str):
        return {} if form == value else None
    text, pieces, values = "" if value is None else as_text(value), _FIELD.split(form), {}
    if not text.startswith(pieces[0]):
        return None
    text = text[len(pieces[0]) :]
    # A stream takes all that it can, so the fields after it are read from the end.
    while pieces[1:] and pieces[1] not in _STREAMS:
        values[pieces[1]], after, text = text.partition(pieces[2]) if pieces[2] else (text, "", "")
        if after != pieces[2]:
            return None
        pieces = pieces[2:]
    if not text.endswith(pieces[-1] if pieces[1:] else "") or (text and not pieces[1:]):
        return None
    text = text.removesuffix(pieces[-1])
    while pieces[3:]:
        if not pieces[-3] or pieces[-3] not in text:
            return None
        text, _, values[pieces[-2]] = text.rpartition(pieces[-3])
        pieces = pieces[:-2]
    values |= {pieces[1]: text} if pieces[1:] else {}
    return values if re.fullmatch(r"-?\d{1,4}", values.get("code", "0")) else None


def _reply_of(values: dict[str, str], call: ToolCall) -> Reply:
    code = int(values["code"]) if "code" in values else None
    stdout, stderr = values.get("stdout", "") + values.get("output", ""), values.get("stderr", "")
    if not stderr:
        stdout, stderr = ERROR_LINE.sub("", stdout), "".join(ERROR_LINE.findall(stdout))
    is_short = len(stdout) < 400 and stdout.count("\n") < 2
    shows_failure = call.error is not None or bool(ERROR_LINE.search(stderr))
    has_failed = (
        bool(code) if code is not None else shows_failure or (is_short and is_refusal(call))
    )
    stdout = "" if _NOTHING.fullmatch(stdout) else stdout
    return Reply(stdout, stderr, code, has_failed, output_is_cut(stdout))


def shows_errors(settings: ShellSettings) -> bool:
    """Return whether the tool passes on what a command that succeeds writes to standard error."""
    return any(_streams_in(form) & {"stderr", "output"} for form in settings.ok)


# Writing results


def write_reply(
    settings: ShellSettings, command: str, streams: dict[str, str], code: int
) -> tuple[Json, list[str]]:
    """Return the result for a command's streams and status, with the paths that are guesses.

    `streams` has `stdout`, `stderr`, and as `output` both in the order in which they were written.
    """
    present = frozenset(name for name in ("stdout", "stderr") if streams[name])
    own = settings.failed if code else settings.ok
    form = next((form for form in own if _fits(form, present)), None)
    if form is None and not any(isinstance(one, str) for one in own):
        others = (one for one in settings.ok + settings.failed if isinstance(one, dict))
        form = next((one for one in others if _fits(one, present) and _is_neutral(one)), None)
    is_sure = form is not None and not (settings.raises and code and isinstance(form, dict))
    if form is None:
        form = _nearest(settings, own, present, code)
    if "output" in _streams_in(form) and streams["output"] != streams["stdout"] + streams["stderr"]:
        is_sure = False  # the tool may join the streams either way
    for text in streams.values():
        is_sure &= not (settings.cuts_at and len(text) > settings.cuts_at)
        is_sure &= not (settings.trims and text[:1].isspace())
        has_odd_end = bool(text) and _newlines(text) != 1
        is_sure &= not (has_odd_end and isinstance(form, str) and _has_own_text(form))
    texts = {name: text.rstrip() if settings.trims else text for name, text in streams.items()}
    guessed = list(_unknown_paths(form, "")) if is_sure else [""]
    return _filled(form, texts | {"code": str(code), "command": command, "unknown": ""}), guessed


def _fits(form: Json, present: frozenset[str]) -> bool:
    """Return whether a form is known to be the one for output on just these streams."""
    fields = _streams_in(form)
    if isinstance(form, dict) and not any(map(_has_labels, form.values())):
        return present <= fields or ("output" in fields and len(present) < 2)
    return fields == present or (fields == {"output"} and len(present) == 1)


def _has_labels(form: Json) -> bool:
    return isinstance(form, str) and bool(_FIELD.search(form)) and _has_own_text(form)


def _is_neutral(form: Json) -> bool:
    """Return whether an object has nothing in it that may tell success from failure."""
    if isinstance(form, dict):
        return all(map(_is_neutral, form.values()))
    return isinstance(form, str) and bool(_FIELD.fullmatch(form))


def _nearest(settings: ShellSettings, own: list[Json], present: frozenset[str], code: int) -> Json:
    """Return a likely form for a case that no recording showed."""
    forms = own or [form for form in settings.ok + settings.failed if "{code}" in as_text(form)]
    forms = forms or ([] if code and isinstance([*settings.ok, ""][0], str) else settings.ok)
    if not forms:
        return "{output}exit code {code}" if code else "{output}"
    form = max(forms, key=lambda one: len(_streams_in(one)))
    fields = _streams_in(form)
    if present <= fields or "output" in fields:
        return form
    if not fields:
        return "{output}" + form if isinstance(form, str) and "{code}" in form else "{output}"
    return _renamed(form, min(fields))


def _renamed(form: Json, stream: str) -> Json:
    if isinstance(form, dict):
        return {key: _renamed(item, stream) for key, item in form.items()}
    return form.replace(f"{{{stream}}}", "{output}") if isinstance(form, str) else form


def _unknown_paths(form: Json, path: str) -> Iterator[str]:
    if isinstance(form, dict):
        for key, item in form.items():
            yield from _unknown_paths(item, f"{path}.{key}" if path else key)
    elif isinstance(form, str) and "{unknown}" in form:
        yield path


def _filled(form: Json, values: dict[str, str], is_inside: bool = False) -> Json:
    if isinstance(form, dict):
        return {key: _filled(item, values, is_inside=True) for key, item in form.items()}
    if is_inside and form in ("{code}", "{unknown}"):
        return int(values["code"]) if form == "{code}" else None
    return _FIELD.sub(lambda found: values[found[1]], form) if isinstance(form, str) else form
