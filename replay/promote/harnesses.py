"""Keeps a trace's prompt, tools and settings once for all the tasks that have them."""

import re
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher
from pathlib import Path

from afterrun.collector.attributes import under
from afterrun.collector.harness import harness_id, harness_parts
from afterrun.model.transcript import ToolDefinition, Transcript
from afterrun.model.values import Json, as_text, decoded
from afterrun.project.settings import Project
from afterrun.replay.tasks.harness_file import Harness, filled_in, read_harness, write_harness
from afterrun.replay.tasks.task import files_in

_PROMOTED_NAME = re.compile(rb"""^harness: ["']?([0-9a-f]{8})["']?\s*$""", re.MULTILINE)


def harness_in(transcript: Transcript) -> dict[str, Json]:
    """As plain data, which can be given stand-ins."""
    settings = under(transcript.harness_parts, "setting ")
    return {
        "system_prompt": transcript.system_prompt,
        "tools": list(map(asdict, transcript.tools)),
        "settings": {name: decoded(value) for name, value in settings.items()},
    }


@dataclass(frozen=True)
class TracedHarness:
    path: Path
    harness: Harness

    @classmethod
    def of(
        cls, data: dict[str, Json], project: Project, personal: tuple[str, ...] | None
    ) -> "TracedHarness | None":
        """`personal` holds the fields named by flags, and is None if nothing was replaced."""
        tools = [ToolDefinition(**tool) for tool in data["tools"]]
        harness = Harness(data["system_prompt"], tools, data["settings"])
        if not (parts := harness_parts(harness.system_prompt, tools, harness.settings, None)):
            return None
        if personal is not None:
            # A task must not share a file that was written when less was being replaced.
            config = project.config()
            hidden = {*personal, *config.personal, *config.redact.fields, *config.redact.patterns}
            parts["replaced"] = as_text(["people", *sorted(hidden)])
        return cls(project.harnesses_dir / f"{harness_id(parts)}.yaml", harness)

    def keep(self) -> None:
        if not self.path.exists():
            write_harness(self.path, self.harness)

    def task_keys(self) -> dict[str, Json]:
        """Those by which a task refers to it."""
        kept = read_harness(self.path).system_prompt if self.path.exists() else None
        own = self.harness.system_prompt
        values = _differences(kept, own) if kept and own and kept != own else {}
        return {"harness": self.path.stem} | ({"prompt_values": values} if values else {})


def _differences(kept: str, own: str) -> dict[str, str]:
    """With as few of the words around them as it takes to turn one prompt into the other."""
    old, new = (re.findall(r"\w(?:[\w@.:/+-]*\w)?|\W", prompt) for prompt in (kept, own))
    for context in (0, 2, 4, 8, 32):
        values = {
            "".join(old[group[0][1] : group[-1][2]]): "".join(new[group[0][3] : group[-1][4]])
            for group in SequenceMatcher(None, old, new).get_grouped_opcodes(context)
        }
        if filled_in(kept, values) == own:
            return values
    return {kept: own}


def harness_named_in(task_path: Path) -> str | None:
    """Only a name that `promote` gave. The file may be too broken to parse."""
    found = _PROMOTED_NAME.search(task_path.read_bytes()) if task_path.is_file() else None
    return found[1].decode() if found else None


def remove_if_unused(name: str, project: Project) -> None:
    """A task is often promoted again to hide more, and then its old prompt must not stay."""
    if not any(name.encode() in path.read_bytes() for path in files_in(project.tasks_dir)):
        for suffix in (".yaml", ".txt"):
            (project.harnesses_dir / f"{name}{suffix}").unlink(missing_ok=True)
