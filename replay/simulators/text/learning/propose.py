"""Proposes a format for each tool whose results are text that holds records.

Texts that name their own fields come first, since their values then name the slots of the others.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.records.learning.evidence import Conversation, ToolUse, mostly
from afterrun.replay.simulators.records.learning.roles import is_conversational
from afterrun.replay.simulators.records.learning.templates import looks_personal
from afterrun.replay.simulators.text.blocks import unwrapped, wrapper_key
from afterrun.replay.simulators.text.formats import COUNT, POSITION, TextFormat, is_field
from afterrun.replay.simulators.text.learning.cards import label_of, record_template
from afterrun.replay.simulators.text.learning.fields import LABEL, finished
from afterrun.replay.simulators.text.learning.known import Known, Sample
from afterrun.replay.simulators.text.learning.layouts import Layout, block_layouts, list_layouts
from afterrun.replay.simulators.text.learning.lines import line_template
from afterrun.replay.simulators.text.learning.styles import document_settings, table_settings
from afterrun.replay.simulators.text.templates import Piece, Slot, Template

_MAX_TEXTS = 100
_MAX_ITEMS = 400
_MAX_SAMPLE_LENGTH = 100_000
_MAX_VALUES_AROUND = 3
_FILE_OR_URL = re.compile(r"\w++://.*|[\w./\\~ -]*\.[a-z]{2,4}")
_PLACES = naming.word_set("path paths dir directory url")
_LISTING = naming.word_set("list search all")

_Settings = dict[str, Json]


def propose_formats(
    conversations: list[Conversation],
    tools: list[str],
    kept: Mapping[str, TextFormat],
    earlier: Mapping[str, TextFormat] | None = None,
) -> dict[str, TextFormat]:
    """Return a format for each of these tools whose results it gives again, byte for byte.

    A value keeps the name that it had in the `earlier` formats, since tasks use it.
    """
    uses: dict[str, list[ToolUse]] = defaultdict(list)
    for use in (use for conversation in conversations for use in conversation.uses):
        uses[use.call.name].append(use)
    answered = {
        tool: [use for use in own if not use.refused and use.call.error is None]
        for tool, own in uses.items()
    }
    samples = {tool: found for tool in tools if (found := _samples(answered.get(tool, [])))}
    if not samples:
        return {}
    known = Known()
    for tool, form in (earlier or {}).items():
        known.add_format(form, answered.get(tool, []))
    for use in (use for own in uses.values() for use in own):
        known.add_call(use)
    for tool, form in kept.items():
        known.add_format(form, answered.get(tool, []))
    proposed = {}
    for tool in sorted(samples, key=lambda tool: _turn(tool, samples[tool])):
        inside = wrapper_key(use.result for use in answered[tool])
        best, most = None, 0.0
        for settings in _candidates(samples[tool], known):
            with suppress(ValueError):
                form = TextFormat.model_validate(settings | {"inside": inside})
                if (share := _share_read(form, answered[tool])) > most:
                    best, most = form, share
            if most >= 0.9:
                break
        if best and most >= 0.9:
            proposed[tool] = best
            known.add_format(best, answered[tool])
    return proposed


def _samples(uses: list[ToolUse]) -> list[Sample]:
    """Return a tool's different texts, or none if they cannot be records."""
    inside = wrapper_key(use.result for use in uses)
    texts = [(unwrapped(use.result, inside), use) for use in uses]
    found = {(t, str(use.args)): Sample(t, use) for t, use in texts if isinstance(t, str)}
    if not found or all(map(is_conversational, uses)):
        return []
    # What a program prints or a file holds has a form of its own each time.
    if any(naming.holds_a_program(use.args) for use in uses) or mostly(map(_names_a_file, uses)):
        return []
    samples, size = [], 0
    for sample in found.values():
        if len(sample.text) <= _MAX_SAMPLE_LENGTH and size < 2 * _MAX_SAMPLE_LENGTH:
            samples.append(sample)
            size += len(sample.text)
    return samples[:_MAX_TEXTS]


def _names_a_file(use: ToolUse) -> bool:
    """Return whether a call asks for the content of a file, a folder or a page."""
    if any(_PLACES.intersection(naming.words(name)[-1:]) for name in use.args):
        return True
    named = (v for v in use.args.values() if isinstance(v, str) and len(v) < 500)
    is_search = not {"search", "find"}.isdisjoint(naming.words(use.call.name))
    return not is_search and any(
        _FILE_OR_URL.fullmatch(value) and value not in str(use.result) for value in named
    )


def _turn(tool: str, samples: list[Sample]) -> tuple[bool, bool, int, str]:
    lines = samples[0].text.split("\n")[:50]
    labels = {*map(label_of, lines)} - {""}
    is_labelled = len(labels) > 1 or bool(re.search(r"\w=|\||\": ", samples[0].text))
    return not is_labelled, naming.suggests_action(tool), -len(labels), tool


def _share_read(form: TextFormat, uses: list[ToolUse]) -> float:
    missed = 0
    for use in uses:
        try:
            form.read(use.result, use.call.arguments)
        except ValueError:
            missed += 1
            if 10 * missed > len(uses):
                return 0
    return 1 - missed / len(uses)


def _candidates(samples: list[Sample], known: Known) -> Iterator[_Settings]:
    """Yield the settings that may fit a tool's texts, the most definite kinds first."""
    for layout in block_layouts(samples):
        for settings in (document_settings(layout, known), table_settings(layout, known)):
            if settings and (around := _around(layout, known)) is not None:
                yield settings | around
    # Lines that each have another label are a card if they can be, and only otherwise a list.
    lists = sorted(list_layouts(samples), key=_may_be_card)
    sure = sum(not _may_be_card(layout) for layout in lists)
    yield from _lists(lists[:sure], known)
    record = _record(samples, known)
    if record and _tells_of_a_record(record, samples, known):
        # A search that only ever found one record may find several.
        tool = samples[0].use.call.name
        is_list = naming.suggests_read(tool) and not _LISTING.isdisjoint(naming.words(tool))
        yield {"each": str(record), "only_seen": "one"} if is_list else {"record": str(record)}
    yield from _lists(lists[sure:], known)


def _may_be_card(layout: Layout) -> bool:
    labels = [label_of(one.text) for one in layout.bodies if one.use is layout.bodies[0].use]
    return len({*labels} - {""}) > 1


def _lists(layouts: list[Layout], known: Known) -> Iterator[_Settings]:
    for layout in layouts:
        each = _record(layout.bodies[:_MAX_ITEMS], known)
        if each and (around := _around(layout, known)) is not None:
            yield {"each": str(each), "between": layout.between} | around


def _record(samples: Sequence[Sample], known: Known) -> Template | None:
    """Return the template of one record, if the texts have wording and several values."""
    if (pieces := record_template(samples, known)) is None:
        return None
    has_labels = sum(slot.name.startswith(LABEL) for slot in Template(pieces).slots) > 1
    record = finished(pieces, samples, known)
    fields = [slot for slot in record.slots if slot.name != POSITION]
    # Passages of prose have commas and numbers too, but no field that anything else names.
    is_keyed = any(naming.is_id_name(slot.name) or slot.name in known.words for slot in fields)
    is_lone_id = len(fields) == 1 and naming.is_id_name(fields[0].name)
    is_lone_id = is_lone_id and any(isinstance(piece, str) for piece in pieces)
    if 2 * sum(slot.name.startswith("value_") for slot in fields) > len(fields):
        return None
    is_record = has_labels or (is_keyed and (len(fields) > 1 or is_lone_id))
    return record if is_record and not looks_personal(str(record)) else None


def _tells_of_a_record(record: Template, samples: list[Sample], known: Known) -> bool:
    """Return whether a text shows more than a rule's own `returns` can say.

    That is so for a card, for a sentence about the record that was asked for, and for one that
    gives a new record's id.
    """
    if "\n" in str(record).strip():
        return sum(bool(label_of(line)) for line in samples[0].text.split("\n")) > 1
    rows = [(one.use, record.read(one.text) or {}) for one in samples]
    echoes = {
        slot.name
        for slot in record.slots
        if mostly(str(values.get(slot.name)) in map(str, use.args.values()) for use, values in rows)
    }
    news = [slot.name for slot in record.slots if slot.name not in echoes]
    tool = samples[0].use.call.name
    if naming.suggests_action(tool) and not naming.suggests_read_only(tool):
        return any(
            (
                naming.is_id_name(name)
                and any(str(values.get(name)) in known.by_value for _, values in rows)
            )
            or (naming.is_id_name(name) and naming.suggests_create(tool))
            for name in news
        )
    is_asked_for = any(
        naming.is_id_name(name)
        or mostly(naming.looks_like_id(values.get(name)) for _, values in rows)
        for name in echoes
    )
    return bool(news) and (is_asked_for or len(re.findall(r"\w[:=] ?\{", str(record))) > 1)


def _around(layout: Layout, known: Known) -> _Settings | None:
    """Return the settings for all that is not a record, or None if that has no fixed form."""
    settings: _Settings = {}
    slots: list[Slot] = []
    values: list[str] = []
    for name, samples in (("header", layout.headers), ("footer", layout.footers)):
        size = Counter(one.text.count("\n") for one in samples).most_common(1)[0][0]
        usual = [one for one in samples if one.text.count("\n") == size]
        wording = _lines(usual, known)
        settings[name] = str(wording)
        slots += wording.slots
        for texts in filter(None, (wording.split(one.text) for one in usual)):
            values += [t for s, t in zip(wording.slots, texts, strict=True) if t and is_field(s)]
    # No record holds these values, so they must not be state that a write could change unseen.
    is_state = any(map(naming.is_status, (slot.name for slot in slots))) or not all(
        re.search(r"\d", text) or (text.istitle() and " " in text) for text in values
    )
    if is_state or sum(map(is_field, slots)) > _MAX_VALUES_AROUND:
        return None
    if layout.empties:
        size = layout.empties[0].text.count("\n")
        empty = _lines([one for one in layout.empties if one.text.count("\n") == size], known)
        if not any(map(is_field, empty.slots)):
            settings["empty"] = str(empty)
    is_counted = any(slot.name == COUNT for slot in slots)
    sizes = {one.count for one in layout.headers} - {0}
    if sizes == {1} and (is_counted or layout.bodies[0].position):
        settings["only_seen"] = "one"
    elif is_counted and 1 not in sizes:
        settings["only_seen"] = "several"
    return settings


def _lines(samples: list[Sample], known: Known) -> Template:
    pieces: list[Piece] = []
    for at in range(samples[0].text.count("\n") + 1):
        lines = [replace(one, text=one.text.split("\n")[at], whole="") for one in samples]
        pieces += ["\n" * bool(at), *line_template(lines, known, around=True)]
    return finished(pieces, samples, known, around=True)
