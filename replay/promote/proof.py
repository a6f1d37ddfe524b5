"""Writes a task, and plays the recorded behaviour against it."""

from dataclasses import dataclass

from afterrun.graders.catalog import Catalog
from afterrun.model.grading import Grade
from afterrun.model.outcome import RecordId
from afterrun.model.runs import Trial
from afterrun.model.values import Json
from afterrun.project import yaml_files
from afterrun.project.yaml_files import YamlFile, compact
from afterrun.replay.promote.draft import Draft
from afterrun.replay.promote.harnesses import harness_named_in, remove_if_unused
from afterrun.replay.simulators.records.gaps import no_rule
from afterrun.replay.simulators.records.own_code import OwnCode
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.playing import play, play_recorded, reference_calls


@dataclass
class Promotion:
    task: str
    path: str
    transcript: str
    reproduced: bool
    """Whether the recorded behaviour fails the task."""
    grades: list[Grade]
    warnings: list[str]
    needs: list[str]
    personal: list[str]
    text: str
    """Of the task file."""


def write_and_prove(draft: Draft, catalog: Catalog, dry_run: bool) -> Promotion:
    path, document = draft.task.file.path, draft.task.file.data
    heading = {key: document[key] for key in ("format", "suite")}
    harness_keys = draft.harness.task_keys() if draft.harness else {}
    document = _laid_out(heading | harness_keys | document)
    if not dry_run:
        _write(draft, document)
    # The proof is of the file as it will be read, not of what was meant to go into it.
    text = yaml_files.to_yaml(document)
    task = Task.of(YamlFile.read(path, text), draft.task.rules)
    graders = catalog.build(task.file, "graders")
    trial = play_recorded(task, graders).trial
    warnings = [*_if_not_caught(task, trial, draft.real_keys), *draft.warnings]
    if reference := task.spec.reference:
        solved = play(task, graders, reference_calls(task), reference.answer).trial
        if solved.status != "pass":
            warnings.append(f"the good run does not pass this task: {_headline(solved)}")
    code = OwnCode(task.rules)
    warnings += dict.fromkeys(
        no_rule(call.name, task.rules[call.name], call.arguments)
        for call in task.recorded_calls
        if not (task.rules.understands(call) or code.backend or code.function(call.name))
    )
    warnings += dict.fromkeys(
        f"the rule of {call.tool} does not reproduce this trace: run `afterrun tools learn`, or "
        "correct it in evals/tools.yaml"
        for call in task.spec.recorded.calls
        if call.overrides_rule
    )
    if draft.needs:
        flags = " ".join(f'--set "{path}=VALUE"' for path in draft.needs[:6])
        warnings.append(
            "a record was seen only in part, so an agent that reads it will be inconclusive: "
            f"promote again with --name {task.id} --force {flags}, or complete the seed"
        )
    return Promotion(
        task.id,
        str(task.file.path),
        draft.source,
        trial.status == "fail",
        trial.grades,
        warnings,
        draft.needs,
        draft.personal,
        text,
    )


def _write(draft: Draft, document: dict[str, Json]) -> None:
    replaced = harness_named_in(draft.task.file.path)
    if draft.harness:
        draft.harness.keep()
    yaml_files.write(draft.task.file.path, document)
    if replaced:
        remove_if_unused(replaced, draft.project)


def _if_not_caught(task: Task, trial: Trial, real_keys: dict[RecordId, str]) -> list[str]:
    if trial.status == "fail":
        return []
    cause = f"could not tell whether the recorded behaviour fails this task ({_headline(trial)})"
    if trial.status == "pass" or not trial.grades:
        cause = "the recorded behaviour does not fail this task, so it would not catch it"
    paths = [change.path for change in trial.outcome.changes or [] if change.kind == "changed"]
    for (table, key), real in real_keys.items():
        paths = [path.replace(f"{table}.{key}.", f"{table}.{real}.", 1) for path in paths]
    also = "" if "unchanged" in task.spec.graders else "--unchanged or "
    return [
        f"{cause}. Say what should have happened: promote again with --name {task.id} --force "
        f"and {also}--expect {paths[0] if paths else 'TABLE.KEY.FIELD'}=VALUE or --like ID, "
        "or add a grader to the file."
    ]


def _headline(trial: Trial) -> str:
    return (trial.reason or "").partition("\n")[0]


def _laid_out(document: dict[str, Json]) -> dict[str, Json]:
    """A line for each field of the conversation's own records, and one for each borrowed record."""
    borrowed = {path for paths in document.get("borrowed", {}).values() for path in paths}
    seed = {
        table: {
            key: compact(r, levels=int(f"{table}.{key}" not in borrowed)) for key, r in rows.items()
        }
        for table, rows in document.get("seed", {}).items()
    }
    depths = {
        "history": 2,
        "recorded": 3,
        "recordings": 2,
        "reference": 2,
        "graders": 1,
        "turns": 1,
    }
    return {
        key: seed
        if key == "seed"
        else compact(value, 0 if key in ("graders", "turns") else 88, depths.get(key, 1))
        for key, value in document.items()
    }
