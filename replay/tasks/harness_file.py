"""The files in evals/harnesses, which hold the prompt, tools and settings that tasks share.

The prompt is a text file beside the YAML, so that it can be copied, edited and given to --system.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from afterrun.collector import attributes
from afterrun.errors import AfterrunError
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json
from afterrun.project import yaml_files
from afterrun.project.yaml_files import Section, YamlFile, compact, short_path


def _known_settings(settings: dict[str, Json]) -> dict[str, Json]:
    if unknown := sorted(settings.keys() - attributes.settings(settings).keys()):
        raise ValueError(f"{unknown[0]} is not a setting that a harness holds. Remove it.")
    return settings


class HarnessFile(Section):
    format: Literal[1] = 1
    system: str | None = None
    """The path of the file with the system prompt, relative to this file's folder."""
    settings: Annotated[dict[str, Json], AfterValidator(_known_settings)] = {}
    tools: list[ToolDefinition] = []


@dataclass(frozen=True)
class Harness:
    """What surrounds the model: its system prompt, tool definitions and settings."""

    system_prompt: str | None
    tools: list[ToolDefinition]
    settings: dict[str, Json]


def read_harness(path: Path) -> Harness:
    file = YamlFile.read(path).parse(HarnessFile)
    prompt = read_prompt(path.parent / file.system) if file.system else None
    return Harness(prompt, file.tools, file.settings)


def write_harness(path: Path, harness: Harness) -> None:
    prompt_path = path.with_suffix(".txt")
    if harness.system_prompt:
        path.parent.mkdir(parents=True, exist_ok=True)
        prompt_path.write_bytes(harness.system_prompt.encode())
    document = {
        "format": yaml_files.FORMAT,
        "system": harness.system_prompt and prompt_path.name,
        "settings": harness.settings,
        "tools": [{k: v for k, v in asdict(tool).items() if v} for tool in harness.tools],
    }
    yaml_files.write(path, {key: compact(value) for key, value in document.items() if value})


def read_prompt(path: Path) -> str:
    try:
        return path.read_bytes().decode()
    except OSError as error:
        problem = f"{error.strerror}. Check the path."
    except UnicodeDecodeError:
        problem = "it is not UTF-8. Save it as UTF-8 text."
    raise AfterrunError(f"cannot read the prompt in {short_path(path)}: {problem}")


def fill_prompt(prompt: str, values: Mapping[str, str]) -> str:
    """Return a prompt with each key of `values` replaced by its value.

    It replaces whole words in one pass, so that no value is replaced inside another.
    """
    texts = sorted(filter(None, values), key=len, reverse=True)
    if not texts:
        return prompt
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, texts))})(?!\w)"
    return re.sub(pattern, lambda found: values[found[0]], prompt)
