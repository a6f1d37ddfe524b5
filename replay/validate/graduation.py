"""Moves a task to the regression suite, and leaves every other byte of its file alone."""

import shutil

from ruamel.yaml import YAML
from ruamel.yaml.reader import Reader

from afterrun.project.yaml_files import YamlFile
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.history import Tally


def why_not_yet(recent: Tally, needed: int) -> str | None:
    if recent.failed:
        return f"it failed {recent.failed} of its latest {recent.decided} decided trials"
    if recent.decided < needed:
        return f"it has {recent.decided} of {needed} decided trials as it is now: run more"
    if recent.undecided > recent.decided:
        return "most of its latest trials were not decided: close their gaps, and run it again"
    return None


def move_to_regression(task: Task) -> None:
    path = task.file.path.resolve()
    content = path.read_bytes()
    encoding = str(Reader(content).encoding)
    text = content.decode(encoding)
    for key, value in YAML(typ="safe", pure=True).compose(text).value:
        if key.value == "suite":
            start, end = value.start_mark.index, value.end_mark.index
            before, word, after = text[start:end].rpartition("capability")
            text = text[:start] + before + "regression" * bool(word) + after + text[end:]
    draft = path.with_name(f".{path.name}.new")
    try:
        draft.write_bytes(text.encode(encoding))
        if YamlFile.read(draft).data != task.file.data | {"suite": "regression"}:
            problem = "it cannot be changed alone, as with an alias. Write `suite: regression`."
            raise task.file.error(["suite"], problem)
        shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
