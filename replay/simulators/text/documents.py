"""Reads and writes the texts that spell a whole value: YAML, JSON and Python's `repr`."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from afterrun.model.values import Json, parse_json
from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.text.reprs import MAX_LENGTH, MAX_NESTING, read_repr

_LONG_NUMBER = re.compile(r"[-+]?\d[\w:.]{200}")


class Document(Section):
    """One way to spell a value."""

    def read(self, text: str) -> Any:
        """Return the value, with Python's own types for times and the like, or raise ValueError."""
        raise NotImplementedError

    def write(self, value: Any) -> str:
        raise NotImplementedError


class PythonStyle(Document):
    def read(self, text: str) -> Any:
        return read_repr(text)

    def write(self, value: Any) -> str:
        return repr(value)


class JsonStyle(Document):
    indent: Annotated[int, Field(ge=0, le=8)] = 0
    tight: bool = False
    """Whether no space follows a comma or a colon."""
    unicode: bool = False
    one_by_one: bool = False
    """Whether a list's items follow each other on new lines, as those of content blocks do."""

    def read(self, text: str) -> Any:
        if not self.one_by_one:
            return parse_json(text)
        return [parse_json(part) for part in re.split(r"(?<=\})\n(?=\{)", text) if text]

    def write(self, value: Any) -> str:
        marks = (",", ":") if self.tight else None
        return "\n".join(
            json.dumps(
                one,
                indent=self.indent or None,
                separators=marks,
                ensure_ascii=not self.unicode,
                default=str,
            )
            for one in (value if self.one_by_one and isinstance(value, list) else [value])
        )


class YamlStyle(Document):
    sort_keys: bool = False
    unicode: bool = False
    width: Annotated[int, Field(ge=0)] = 80
    """Where long texts are folded. With 0 they are not."""
    indent_lists: bool = False
    inline: bool = False
    """Whether lists and mappings of plain values are written in brackets."""

    def read(self, text: str) -> Any:
        return _read_yaml(text)

    def write(self, value: Any) -> str:
        import yaml

        indent_lists = self.indent_lists

        class Dumper(yaml.SafeDumper):
            def ignore_aliases(self, data: Json) -> bool:
                return True

            def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
                super().increase_indent(flow, indentless and not indent_lists)

        Dumper.add_multi_representer(object, lambda dumper, one: dumper.represent_str(str(one)))
        text = yaml.dump(
            value,
            Dumper=Dumper,
            sort_keys=self.sort_keys,
            allow_unicode=self.unicode,
            width=self.width or MAX_LENGTH,
            default_flow_style=None if self.inline else False,
        )
        return text.removesuffix("\n")


@lru_cache(maxsize=64)
def _read_yaml(text: str) -> Any:
    import yaml

    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
    loader, depth = getattr(yaml, "CSafeLoader", yaml.SafeLoader), 0
    try:
        # Events come one at a time, so a bad text is refused before anything is built from it.
        for event in yaml.parse(text, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if getattr(event, "anchor", None) or getattr(event, "tag", None):
                raise ValueError("it has an anchor, an alias or a tag")
            if depth > MAX_NESTING:
                raise ValueError(f"it is nested deeper than {MAX_NESTING} levels")
            bare = event.value if isinstance(event, yaml.ScalarEvent) and not event.style else ""
            if _LONG_NUMBER.match(bare):
                raise ValueError("it has a number of over 200 digits")
        return yaml.load(text, loader)
    except (yaml.YAMLError, OverflowError) as error:
        raise ValueError(f"it is not YAML: {error}") from None


def document_styles(text: str) -> Iterator[tuple[str, Document]]:
    """Yield the styles that the start of a text allows, each with its setting's name."""
    flags = (False, True)
    if re.match(r'\[?\s*+\{\s*+"', text):
        layouts = [(0, False), (0, True), (2, False), (4, False)]
        for apart, (indent, tight), unicode in product(flags, layouts, flags):
            style = JsonStyle(indent=indent, tight=tight, unicode=unicode, one_by_one=apart)
            yield "json", style
    elif re.match(r"[\[({]|[A-Za-z_][\w.]*+[(=]", text):
        yield "python", PythonStyle()
    elif re.match(r"(?:- )?[a-z_]\w*+:\s", text):
        for inline, indent, width, sort, unicode in product(flags, flags, (80, 0), flags, flags):
            yield (
                "yaml",
                YamlStyle(
                    sort_keys=not sort,
                    unicode=unicode,
                    width=width,
                    indent_lists=indent,
                    inline=inline,
                ),
            )
