"""Reads an app's log and its reply, to tell why a request brought no answer."""

import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import PurePath

from afterrun.model.provider_errors import MODEL_URL, classify_error_text
from afterrun.model.values import Json, leaves, named_leaves, one_line
from afterrun.replay.agents.diagnosis import ProviderTrouble
from afterrun.replay.agents.http.replies import Reply
from afterrun.replay.trials.attempt import Attempt

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# Python indents the members of an exception group, and Next.js puts a cross before an error.
_DECORATION = re.compile(r"^ +\| |^ ?\u2a2f ", re.MULTILINE)
_ERROR = re.compile(
    r"^(?:\S.{0,200}?[\s:](?=[\w.]+(?: \[\w+\])?[:(]))??"
    r"(?P<error>(?:[a-z_][\w.]*\.)?(?:[A-Z]\w*)?(?:Error|Exception|Exceeded|Timeout|Triggered)"
    r"(?: \[\w+\])?(?::.*|\(.*)?$(?:\n[\s}\]].*)*)",
    re.MULTILINE,
)
_TRACEBACK_END = re.compile(r'^  File ".*\n(?:  .*\n)*(?P<error>\w.*)', re.MULTILINE)
_PYTHON_FRAME = re.compile(r'^  File "(.+)", line (\d+)', re.MULTILINE)
_NODE_FRAME = re.compile(r"^ +at (?:.*\()?(\S+):(\d+):\d+\)?", re.MULTILINE)
_LIBRARY = re.compile(r"-packages|node_modules|[/\\][Ll]ib[/\\]python|^node:|^<")
_NAMES_A_MODEL = re.compile(r"openai|anthropic|litellm|genai|bedrock|\bAI_\w+Error", re.IGNORECASE)
_MISSING_KEY = re.compile(
    r"\b(?:request\.\w+(?:\(\))?\)?|body|payload)\[(['\"])(?P<key>[\w-]+)\1\].*\n(?:[ ~^]*\n)?"
    r"[\w.]*KeyError: "
)
# An app that replies with an exception's text leaves out its class. These are the SDKs' own words.
_SDK_MESSAGE = re.compile(r"(?:^|: )(?:Connection error|Request timed out)\.$", re.MULTILINE)
_GATEWAY_STATUSES = (429, 502, 503, 504, 529)


@dataclass(frozen=True)
class Log:
    """What an app printed to its two streams."""

    stdout: str
    stderr: str

    def since(self, earlier: "Log") -> "Log":
        return Log(_after(self.stdout, earlier.stdout), _after(self.stderr, earlier.stderr))

    @property
    def text(self) -> str:
        whole = f"{self.stdout[-(2**15) :]}\n{self.stderr}".replace("\r\n", "\n")
        return _DECORATION.sub("", _COLOUR.sub("", whole))

    @property
    def last_error(self) -> str | None:
        """The last exception in the log, with the lines that continue it."""
        text = self.text
        found = [*_ERROR.finditer(text), *_TRACEBACK_END.finditer(text)]
        last = max(found, key=lambda match: match.start("error"), default=None)
        return last["error"].strip() if last else None

    @property
    def cause(self) -> str:
        """One line that best says why the app stopped."""
        if error := self.last_error:
            return one_line(error.partition("\n")[0], 400) + self._place_of(error)
        lines = [line for line in self.text.splitlines() if line.strip()]
        return one_line(" | ".join(lines[-3:]))[-400:] or "it printed nothing"

    def _place_of(self, error: str) -> str:
        """Return the line of the app's own code from which an error came, if the log shows it."""
        traceback = self.text.rpartition(error)[0].rpartition("Traceback (most recent")[2]
        frames = _NODE_FRAME.findall(error) or _PYTHON_FRAME.findall(traceback)[::-1]
        own = (
            f"{PurePath(file).name}:{line}" for file, line in frames if not _LIBRARY.search(file)
        )
        return next((f" (at {one_line(place, 100)})" for place in own), "")


def _after(text: str, earlier: str) -> str:
    """Return what is new in a log, of which only the end may have been kept."""
    if text.startswith(earlier):
        return text[len(earlier) :]
    return text.partition(earlier[-500:])[2] or text


def provider_trouble(reply: Reply | None, log: Log, attempt: Attempt) -> ProviderTrouble | None:
    """Return the provider trouble behind a failed request, if the log or the reply shows one."""
    error = log.last_error
    for text in filter(None, [error, _own_words(reply) if reply else None]):
        if any(call.error and call.error in text for call in attempt.calls):
            return None  # It is a tool's refusal, which may have the words of an outage.
        if trouble := "outage" if _SDK_MESSAGE.search(text) else classify_error_text(text):
            return trouble, one_line(text.partition("\n")[0], 1000)
    if reply and reply.status in _GATEWAY_STATUSES and not error:
        return "outage", f"the app answered {status_of(reply)}: {reply.summary}"
    return None


def survived_trouble(log: Log) -> str | None:
    """Return a model provider's error that the app logged before it answered anyway."""
    error = log.last_error or ""
    is_from_model = _NAMES_A_MODEL.search(error) or MODEL_URL.search(error)
    return log.cause if is_from_model and classify_error_text(error) else None


def missing_key(log: Log, body: Json) -> str | None:
    """Return the key that a Python app looked for in the request, if the request lacks it."""
    found = _MISSING_KEY.search(log.text)
    sent = {name for name, _ in named_leaves(body)}
    return found["key"] if found and found["key"] not in sent else None


def status_of(reply: Reply) -> str:
    phrases = {status.value: status.phrase for status in HTTPStatus}
    return f"{reply.status} {phrases.get(reply.status, '')}".strip()


def _own_words(reply: Reply) -> str:
    """Return the text of an error reply without its status, which would read as a provider's."""
    documents = reply.documents[-3:] if reply.events is None else [reply.error]
    texts = [leaf for leaf in leaves(documents) if isinstance(leaf, str)]
    text = "\n".join(texts) or reply.summary
    # The error pages of Flask and of Python's own server repeat it.
    return re.sub(rf"^{status_of(reply)}|Error code: {reply.status}(?= Message)", "", text)
