"""Production keeps to a backend's rules, so no trace shows them. A changed agent may break one.

Each backend here is learned from careful runs alone, and is then sent the careless calls.
"""

import pytest

import afterrun
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.simulator import fidelity
from backends import WORDS, Backend, play
from recorded import load
from worlds import Refused


class Pages(Backend):
    """An edit must name the version that it builds on."""

    def stock(self):
        self.key = f"P-{self.number}00"
        page = {"page_id": self.key, "text": "draft", "version": self.chance.randint(2, 9)}
        return {"pages": {self.key: page}}

    def get_page(self, page_id):
        return self.find("pages", page_id)

    def update_page(self, page_id, text, expected_version):
        if (page := self.find("pages", page_id))["version"] != expected_version:
            raise Refused("someone else has edited the page")
        page.update(text=text, version=expected_version + 1)
        return page

    def look(self, chance):
        return [("get_page", {"page_id": self.key})]

    def act(self, chance, behind=0):
        version = self.data["pages"][self.key]["version"] - behind
        text = " ".join(chance.sample(WORDS, 3))
        return "update_page", {"page_id": self.key, "text": text, "expected_version": version}

    def careless(self, chance):
        return [self.act(chance, behind=1)]


class Teams(Backend):
    """Nobody joins twice."""

    def stock(self):
        self.key = f"T-{self.number}00"
        return {"teams": {self.key: {"team_id": self.key, "members": [f"U-{self.number}000"]}}}

    def get_team(self, team_id):
        return self.find("teams", team_id)

    def add_member(self, team_id, member):
        if member in (team := self.find("teams", team_id))["members"]:
            raise Refused("already a member")
        team["members"].append(member)
        return team

    def look(self, chance):
        return [("get_team", {"team_id": self.key})]

    def act(self, chance):
        member = f"U-{self.number}{chance.randint(100, 999)}"
        return "add_member", {"team_id": self.key, "member": member}

    def careless(self, chance):
        return [("add_member", {"team_id": self.key, "member": f"U-{self.number}000"})]


class Diary(Backend):
    """Appointments do not overlap."""

    def stock(self):
        self.data, self.owner = {"events": {}}, f"D-{self.number}00"
        for hour in (8, 10):
            self.create_event(**self.slot(hour))
        return self.data

    def slot(self, hour, minute="00"):
        start, end = (
            f"2026-06-{self.number % 28 + 1:02}T{h:02}:{minute}" for h in (hour, hour + 1)
        )
        return {"diary_id": self.owner, "start": start, "end": end}

    def list_events(self, diary_id):
        return list(self.data["events"].values())

    def create_event(self, diary_id, start, end):
        events = self.data["events"]
        if any(one["start"] < end and start < one["end"] for one in events.values()):
            raise Refused("that time is taken")
        key = f"E-{self.chance.randint(10**6, 10**7 - 1)}"
        events[key] = {"event_id": key, "diary_id": diary_id, "start": start, "end": end}
        return events[key]

    def look(self, chance):
        return [("list_events", {"diary_id": self.owner})]

    def act(self, chance):
        return "create_event", self.slot(8 + 2 * len(self.data["events"]))

    def careless(self, chance):
        return [("create_event", self.slot(8, "30"))]


class Projects(Backend):
    """A project's tasks are deleted with it, and no run looks for them afterwards."""

    def stock(self):
        self.key, self.task = f"P-{self.number}00", f"K-{self.number}500"
        return {
            "projects": {self.key: {"project_id": self.key, "title": self.chance.choice(WORDS)}},
            "tasks": {self.task: {"task_id": self.task, "project_id": self.key, "done": False}},
        }

    def get_project(self, project_id):
        return self.find("projects", project_id)

    def get_task(self, task_id):
        return self.find("tasks", task_id)

    def delete_project(self, project_id):
        self.find("projects", project_id)
        self.data = {"projects": {}, "tasks": {}}
        return {"ok": True}

    def look(self, chance):
        tasks = [("get_task", {"task_id": key}) for key in self.data["tasks"]]
        return [("get_project", {"project_id": self.key}), *tasks]

    def act(self, chance):
        return "delete_project", {"project_id": self.key}

    def careless(self, chance):
        return [self.act(chance), ("get_task", {"task_id": self.task})]


class Tickets(Backend):
    """Ids are counted up, so the one next to a known ticket is somebody else's."""

    def stock(self):
        self.key = 100 * self.number
        keys = (self.key, self.key + 1)
        return {"tickets": {key: {"ticket_id": key, "note": "new"} for key in keys}}

    def get_ticket(self, ticket_id):
        return self.find("tickets", ticket_id)

    def update_ticket(self, ticket_id, note):
        self.find("tickets", ticket_id)["note"] = note
        return self.data["tickets"][ticket_id]

    def look(self, chance):
        return [("get_ticket", {"ticket_id": key}) for key in (self.key, self.key + 70)]

    def act(self, chance):
        return "update_ticket", {"ticket_id": self.key, "note": " ".join(chance.sample(WORDS, 3))}

    def careless(self, chance):
        return [("get_ticket", {"ticket_id": self.key + 1})]


@pytest.mark.parametrize("kind", [Pages, Teams, Diary, Projects, Tickets], ids=lambda k: k.__name__)
def test_a_careless_call_gets_no_wrong_answer_and_a_careful_one_is_answered(project, kind):
    load(project, {n: play(kind, n, 0)[0] for n in range(10, 30)})
    task = afterrun.load_task(project.json("promote", "run-10.", "--raw")[0]["path"])

    def last_answer(plan):
        backend, env = kind(10), task.environment()
        for tool, arguments in [*backend.look(None), *plan(backend)]:
            answer = env.call(tool, arguments)
            real = ToolCall(tool, arguments, backend.call(tool, arguments))
        return answer, real

    assert fidelity(*last_answer(lambda backend: backend.careless(backend.chance))) == "gap"
    careful, _ = last_answer(lambda backend: [backend.act(backend.chance)])
    assert careful.source != "gap"
    assert "error" not in careful.result
