"""The types of built-in graders' settings."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from afterrun.model.values import Json, as_text, split_path


def _parts(path: Json) -> list[str]:
    parts = split_path(path) if isinstance(path, str | list) else []
    # An empty part may be the start of a key, as in files..env.
    if not parts or not parts[0] or not parts[-1]:
        raise ValueError("write it as TABLE.KEY.FIELD, or as a list of those parts.")
    return parts


def _one_place(parts: list[str]) -> list[str]:
    if "*" in parts:
        raise ValueError(
            "`*` works only in `only_changed`. Name the key, or end the path before it."
        )
    return parts


def _listed(value: Json) -> Json:
    return value if isinstance(value, list) else [value]


def _text(value: Json) -> Json:
    return as_text(value) if type(value) in (int, float) else value


_Parts = Annotated[list[str], BeforeValidator(_parts)]
Path = Annotated[_Parts, AfterValidator(_one_place)]
Paths = Annotated[list[_Parts], BeforeValidator(_listed)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[list[Text], Field(min_length=1), BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=0, strict=True)]
Amount = Annotated[float, Field(ge=0, strict=True)]
