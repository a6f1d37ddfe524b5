"""Reads the status of a structured tool result from its flags, codes, error fields and messages."""

import re
from collections import defaultdict
from functools import lru_cache

from afterrun.model import naming
from afterrun.model.replies import ENGLISH, is_readable
from afterrun.model.result_texts import (
    AWAITS_APPROVAL,
    CALL_FAILED_WORDS,
    DOUBTING,
    ERROR_WORDS,
    FAILED_WORDS,
    GOOD_STATUS_WORDS,
    LIKELY_OK,
    LIKELY_REFUSED,
    OK,
    REFUSED,
    REFUSING,
    SUCCESS_WORDS,
    UNCLEAR,
    Finding,
    ToolRequest,
    is_sentence,
    normalize_text,
    status_of_text,
)
from afterrun.model.values import Json, as_text, decoded, leaves, same

_DEEPEST = 4
_MOST_ITEMS = 50

_ERROR_FIELD = re.compile(
    r"(?:is|has|user|validation|(?:non)?field|api|tool)?(?:{})"
    r"(?:messages?|msg|code|description|text|details?|type|reason|meldung)?".format(
        "|".join(ERROR_WORDS)
    )
)
_NAMES_BY_KIND = {
    "flag": " ".join(SUCCESS_WORDS) + " issuccess issuccessful isok wassuccessful",
    "error": "traceback stacktrace stack failed faultstring violations problems",
    "exit": "exitcode returncode exitstatus rc",
    "status": "status statuscode httpstatus httpstatuscode httpcode responsecode outcome state "
    "estado situacao statut stato resultcode",
    "message": "message msg detail reason mensagem mensaje motivo meldung nachricht grund "
    "messaggio raison statustext stderr warning",
    "payload": "data result results body response output content value json text stdout resultado "
    "ergebnis resultat structuredcontent",
    "about": "code type title hint details instance meta metadata extensions timestamp time "
    "requestid traceid correlationid retryable retryafter headers url method path jsonrpc "
    "documentationurl docurl responsemetadata elapsed duration durationms suggestion suggestions "
    "command codigo",
}
_KIND_BY_NAME = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}
_EFFECTS = naming.word_set("updated changed modified saved applied accepted allowed sent done")
_CHECKERS = naming.word_set("validate verify lint typecheck compile check")
_NO_ERROR = naming.word_set("0 200 ok none null false success noerror noerrors na")
_WRAPPED = re.compile(
    r"(?:```json\n|(?:\w+ )?(?:result|response|output):\s)(\{.*\})(?:\n```)?",
    re.DOTALL | re.IGNORECASE,
)


def status_of_result(result: Json, request: ToolRequest, depth: int = 0) -> Finding:
    """Return the status that a result shows by itself. `depth` counts the envelopes around it."""
    if isinstance(result, str):
        inner = decoded(result) if depth and result.startswith(("{", "[")) else _unwrapped(result)
        if isinstance(inner, str):
            return status_of_text(result, request)
        result = inner
    if depth > _DEEPEST:
        return OK
    if isinstance(result, dict):
        return _ResultObject(result, request, depth).status()
    if isinstance(result, list):
        return _status_of_list(result, request, depth)
    if result is False and request.role != "reads":
        is_an_echo = any(value is False for value in request.given)
        return LIKELY_REFUSED if request.role == "acts" and not is_an_echo else UNCLEAR
    if result == -1 and request.role == "acts":
        return UNCLEAR
    return OK


def _unwrapped(text: str) -> Json:
    """Return the object in a Markdown fence or after a label such as "Result:", else the text."""
    found = _WRAPPED.fullmatch(text) if text.endswith(("}", "```")) else None
    return inner if found and isinstance(inner := decoded(found[1]), dict) else text


def _status_of_list(items: list[Json], request: ToolRequest, depth: int) -> Finding:
    objects = [item for item in items[:_MOST_ITEMS] if isinstance(item, dict)]
    if not objects:
        if (
            len(items) == 2
            and isinstance(items[1], str)
            and as_text(items[0]) in ("false", "error", "null")
        ):
            return UNCLEAR  # a pair of a verdict and its reason
        is_lone_text = len(items) == 1 and isinstance(items[0], str)
        return REFUSED if is_lone_text and status_of_text(items[0], request) == REFUSED else OK
    if all(item.get("type") == "text" and "text" in item for item in objects):
        text = "\n".join(as_text(item["text"]) for item in objects)
        return status_of_result(text, request, depth + 1)
    if _are_validation_errors(items):
        return REFUSED
    if request.role == "reads" and (len(items) > 1 or depth):
        return OK
    # A batch reports on each of its items.
    verdicts = [
        item for item in objects if any(_field_kind(name) in ("error", "flag") for name in item)
    ]
    refused = sum(
        _ResultObject(item, request, depth + 1, True).status() == REFUSED for item in verdicts
    )
    if refused and request.selects and any(len(item) > 1 for item in objects):
        return UNCLEAR  # rows may have a column named `error`
    return OK if not refused else REFUSED if refused == len(objects) else UNCLEAR


def is_an_envelope(result: dict[str, Json]) -> bool:
    """Return whether an object has fields that report on a call, as any tool's reply may."""
    return any(
        _field_kind(name) in ("flag", "error", "exit", "message", "payload") for name in result
    )


def _are_validation_errors(value: Json) -> bool:
    """Return whether a value is a list of errors in the form of pydantic and FastAPI."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and {"loc", "msg"} <= first.keys()


@lru_cache(maxsize=8192)
def _normalized_name(name: str) -> str:
    """Return a name in lower case, without separators or accents."""
    return "".join(naming.words(normalize_text(name)))


@lru_cache(maxsize=8192)
def _field_kind(name: str) -> str:
    """Return what a field's name says that it holds: a key of `_NAMES_BY_KIND`, or "data"."""
    normalized = _normalized_name(name)
    return _KIND_BY_NAME.get(normalized) or (
        "error" if _ERROR_FIELD.fullmatch(normalized) else "data"
    )


def _word(value: Json) -> str:
    return _normalized_name(value) if isinstance(value, str) and len(value) <= 40 else ""


def _number(value: Json) -> int | None:
    if isinstance(value, str) and (found := re.fullmatch(r"(-?[0-9]{1,5})(?: [A-Z].*)?", value)):
        return int(found[1])
    return value if type(value) is int else None


def _is_empty(value: Json) -> bool:
    return all(leaf is None or leaf == "" for leaf in leaves(value))


def _is_no_error(leaf: Json) -> bool:
    """Return whether the value of an error field means that nothing went wrong.

    Some APIs always send the field, with a code of zeros or a word such as "OK".
    """
    return not leaf or _word(as_text(leaf)) in _NO_ERROR or not as_text(leaf).strip("0")


def _are_field_errors(value: Json) -> bool:
    """Return whether a value is a list of sentences, as a form gives for a refused field."""
    return isinstance(value, list) and bool(value) and naming.is_prose(value[0])


class _ResultObject:
    """Reads the status of a result that is an object.

    The object is either a report on the call, or a record. A record's `status` and `error` describe
    the record, and not the call.
    """

    def __init__(
        self, result: dict[str, Json], request: ToolRequest, depth: int, is_item: bool = False
    ) -> None:
        self._result, self._request, self._depth = result, request, depth
        self._is_wrapped = depth > is_item
        self._reads = request.role == "reads"
        self._fields: defaultdict[str, dict[str, Json]] = defaultdict(dict)
        named = request.arguments if isinstance(request.arguments, dict) else {}
        for name, value in result.items():
            if isinstance(value, str | int) and not isinstance(value, bool):
                is_echo = value in request.given and (name in named or isinstance(value, str))
                is_echo = is_echo or (value in request.given and _field_kind(name) == "data")
            else:
                is_echo = name in named and same(named[name], value)
            self._fields["echo" if is_echo else _field_kind(name)][name] = value
        if "jsonrpc" in result:
            self._fields["data"].pop("id", None)
        self._data = {n: v for n, v in self._fields["data"].items() if not _is_empty(v)}
        self._has_id = any(
            naming.is_id_name(n) and not _are_field_errors(v) for n, v in self._data.items()
        )
        self._is_record = self._has_id or len(self._data) + bool(self._fields["echo"]) > 2

    def status(self) -> Finding:
        if True in (self._result.get("isError"), self._result.get("is_error")):
            return REFUSED
        if _are_validation_errors(self._result.get("detail")) or self._is_an_exception():
            return REFUSED
        if self._is_record and (self._reads or self._is_wrapped) and not self._is_a_report():
            # It may be a failed job that was looked up, or a failure that carries an id.
            is_report = self._opens_with_verdict() or not self._has_id
            says_no = self._has_error() or self._flag() is False
            is_explained = self._fields["message"] and len(self._data) <= 2
            if is_explained and (self._says_it_failed() or self._message_refuses()):
                return UNCLEAR
            return UNCLEAR if is_report and says_no else OK
        return self._by_code() or self._by_verdict() or self._by_content()

    def _says_it_failed(self) -> bool:
        return not CALL_FAILED_WORDS.isdisjoint(map(_word, self._fields["status"].values()))

    def _message_refuses(self) -> bool:
        said = normalize_text(as_text(self._result.get("message", ""))[:200])
        return not self._fields["echo"] and bool(re.search(r"\bcould not be\b", said))

    def _is_an_exception(self) -> bool:
        """Return whether the object is an exception, written out as its class and its message."""
        if self._has_id or not self._fields["message"]:
            return False
        names = (self._result.get(key) for key in ("name", "type", "__type", "__typename"))
        return any(isinstance(n, str) and n.endswith(("Error", "Exception")) for n in names)

    def _is_a_report(self) -> bool:
        """Return whether the object opens with a negative verdict, and the rest gives details."""
        if self._has_id or not self._opens_with_verdict():
            return False
        if self._fields["echo"] and not (self._fields["message"] or self._fields["error"]):
            return False  # the status of what was looked up
        return (self._by_code() or self._by_verdict()) == REFUSED

    def _opens_with_verdict(self) -> bool:
        return _field_kind(next(iter(self._result))) in ("error", "flag", "status")

    def _flag(self) -> bool | None:
        flags = {as_text(value).lower() for value in self._fields["flag"].values()}
        is_false = "false" in flags or ("0" in flags and len(self._fields["error"]) < 1)
        return False if is_false else True if flags & {"true", "1"} else None

    def _has_error(self) -> bool:
        return any(
            value and type(value) is not float and not all(map(_is_no_error, leaves(value)))
            for value in self._fields["error"].values()
        )

    def _by_code(self) -> Finding | None:
        for value in self._fields["exit"].values():
            if (code := _number(value)) is not None:
                # grep, diff and test runners answer with 1, and say nothing on stderr.
                is_an_answer = code == 1 and self._result.get("stderr") == ""
                return OK if code == 0 else UNCLEAR if is_an_answer else REFUSED
        codes = list(self._fields["status"].values())
        codes += [] if self._data or len(self._result) == 1 else [self._result.get("code")]
        if isinstance(meta := self._result.get("meta"), dict):
            codes += [meta.get("code"), meta.get("status")]
        for code in filter(None, map(_number, codes)):
            if 400 <= code < 600 or -32768 <= code <= -32000:  # HTTP and JSON-RPC
                return REFUSED
            if 200 <= code < 300 and not self._has_error() and self._flag() is not False:
                inner = self._by_payload()
                return inner if inner == REFUSED and self._has_structure_inside() else OK
        return None

    def _has_structure_inside(self) -> bool:
        return any(isinstance(decoded(v), dict) for v in self._fields["payload"].values())

    def _by_verdict(self) -> Finding | None:
        flag, request = self._flag(), self._request
        if flag is False:
            return UNCLEAR if self._awaits_a_person() else REFUSED
        statuses = [_word(value) for value in self._fields["status"].values()]
        if _word(self._result.get("type")) == "error":
            statuses.append("error")
        if not CALL_FAILED_WORDS.isdisjoint(statuses):
            is_asked_for = naming.is_status(request.tool) and not self._fields["message"]
            is_its_state = "state" in self._result or is_asked_for
            is_its_state = is_its_state and self._reads and not self._has_error()
            return UNCLEAR if is_its_state else REFUSED
        if self._result.get("status") is False and not self._is_record:
            return UNCLEAR if self._reads else REFUSED
        # `reject_claim` has done its job when the status is `rejected`.
        failed = [s for s in statuses if s in FAILED_WORDS and not request.is_own_verb(s)]
        if failed and self._reads:
            return UNCLEAR if self._has_error() or not self._fields["echo"] else LIKELY_OK
        if failed and request.role == "unknown" and self._fields["echo"] and not self._has_error():
            return UNCLEAR  # it may be what `review_claim` decided
        if self._is_record and not self._opens_with_verdict() and (failed or self._has_error()):
            return REFUSED if request.role == "acts" and len(self._data) <= 2 else UNCLEAR
        if self._has_error():
            is_count = all(type(value) is int for value in self._fields["error"].values())
            is_partial = flag or not SUCCESS_WORDS.isdisjoint(statuses)
            is_partial = is_partial or (is_count and bool(self._data)) or self._has_payload()
            # A checker's job is to list errors.
            lists = all(isinstance(value, list) for value in self._fields["error"].values())
            is_partial = is_partial or (lists and request.is_named(_CHECKERS))
            is_partial = is_partial or ((lists or is_count) and request.is_named(ERROR_WORDS))
            is_partial = is_partial or self._awaits_a_person()
            return UNCLEAR if is_partial and not failed else REFUSED
        if failed:
            return REFUSED
        if not self._reads and not self._is_record:
            for name, value in self._data.items():
                field_name = _normalized_name(name)
                is_effect = field_name in _EFFECTS or request.is_own_verb(field_name)
                if value is False and is_effect:
                    undoes = request.role != "acts" or not field_name.endswith(("ed", "nt"))
                    return UNCLEAR if undoes and field_name not in _EFFECTS else REFUSED
        return OK if flag or not SUCCESS_WORDS.isdisjoint(statuses) else None

    def _awaits_a_person(self) -> bool:
        """Return whether the call is held back for approval, which is no failure."""
        names = [name for name, value in self._data.items() if value is True]
        said = [*names, *self._fields["status"].values(), self._result.get("error")]
        texts = (" ".join(naming.words(one[:200])) for one in said if isinstance(one, str))
        return any(map(AWAITS_APPROVAL.match, texts))

    def _has_payload(self) -> bool:
        payloads = self._fields["payload"].values()
        return any(isinstance(value, dict | list) and not _is_empty(value) for value in payloads)

    def _by_payload(self) -> Finding | None:
        inside = [v for v in self._fields["payload"].values() if v is not None and v != ""]
        if not inside and len(self._result) == 1:
            # GraphQL puts its verdict under the operation's name.
            inside = [value for value in self._data.values() if isinstance(value, dict)]
        return status_of_result(inside[0], self._request, self._depth + 1) if inside else None

    def _by_content(self) -> Finding:
        """Read the status from the message or the data, for an object that has no verdict."""
        texts = [v for v in self._fields["message"].values() if isinstance(v, str) and v.strip()]
        said = status_of_text(texts[0], self._request) if texts else None
        if self._is_record:
            is_refusal = said and (said.status == "refused" or self._message_refuses())
            return UNCLEAR if is_refusal else OK
        if said and said.status == "refused":
            # In {"eligible": false, "reason": …} a check gives its answer and explains it.
            is_an_answer = self._reads and any(value is False for value in self._data.values())
            has_more = self._has_payload() or self._result.get("stdout")
            return UNCLEAR if has_more or is_an_answer or self._awaits_a_person() else said
        inner = self._by_payload()
        is_doubted = self._has_odd_code() or (inner != REFUSED and self._shows_trouble())
        if is_doubted and not self._has_payload():
            return UNCLEAR
        if inner:
            if self._request.role != "acts" and self._fields["echo"] and self._has_content():
                return UNCLEAR if inner.status == "refused" else OK
            return OK if self._data and len(self._result) > 1 and inner != REFUSED else inner
        if said and (said.status == "ok" or not any(map(_word, self._fields["status"].values()))):
            is_negative = any(type(value) is int and value < 0 for value in self._data.values())
            return LIKELY_OK if self._reads and self._data and not is_negative else said
        if self._reads:
            return LIKELY_OK if all(map(self._is_plain_data, self._data.items())) else UNCLEAR
        if not all(map(self._is_good_status, self._fields["status"].values())):
            return UNCLEAR
        is_told = any(map(_word, self._fields["status"].values()))
        is_plain = all(map(self._is_plain_data, self._data.items()))
        return LIKELY_OK if is_told or is_plain else UNCLEAR

    def _shows_trouble(self) -> bool:
        """Return whether a failure shows under an ordinary name, as in a form's errors by field."""
        for name, value in self._data.items():
            word = _normalized_name(name)
            if word in FAILED_WORDS and value and not self._request.is_own_verb(word):
                return not self._reads or value is True
            said = value[0] if isinstance(value, list) else None if self._reads else value
            item = said if isinstance(said, dict) and not self._reads else {}
            if any(_field_kind(key) == "error" and not _is_no_error(v) for key, v in item.items()):
                return True
            if is_sentence(said) and REFUSING.search(normalize_text(str(said))):
                return True
        codes = (one for one in self._fields["status"].values() if isinstance(one, str))
        return not self._data and any(
            one.isupper() and DOUBTING.search(normalize_text(one[:60]).replace("_", " "))
            for one in codes
        )

    def _has_content(self) -> bool:
        """Return whether the object holds fetched text, as opposed to the tool's own words."""
        return any(isinstance(self._result.get(name), str) for name in ("content", "text", "body"))

    def _has_odd_code(self) -> bool:
        """Return whether `code` has an unknown value. Each API has its own, mostly for errors."""
        code = self._result.get("code")
        if code is None or self._data or len(self._result) == 1 or "code" in self._fields["echo"]:
            return False
        return as_text(code).lower() not in (*_NO_ERROR, *GOOD_STATUS_WORDS)

    def _is_good_status(self, value: Json) -> bool:
        if not isinstance(value, str):
            return value is not False
        word = _word(value)
        if word in GOOD_STATUS_WORDS or self._request.is_own_verb(word):
            return True
        spaced = " ".join(naming.words(normalize_text(value[:100])))
        is_participle = re.search(r"(?:ed|ad[oa]|id[oa])\b", spaced)
        return bool(is_participle) and not DOUBTING.search(spaced)

    def _is_plain_data(self, field: tuple[str, Json]) -> bool:
        """Return whether a field is surely data.

        A field of an unknown name may instead say "failed" in a language that Afterrun does not
        read.
        """
        name, value = field
        if not ENGLISH.isdisjoint(naming.words(name)) or is_readable(" ".join(naming.words(name))):
            return True
        if value is False:
            return self._reads
        if not is_sentence(value):
            return True
        is_a_name = value.isascii() and (value.istitle() or " " not in value)
        return (self._reads and is_a_name) or is_readable(value)
