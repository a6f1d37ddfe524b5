"""Backends whose tools take lists of keys or of records, with different replies and failures."""

from collections import Counter

from graphs import environment, learned

from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.simulator import fidelity
from backends import WORDS, Backend, play
from worlds import Refused

STATES = ("open", "waiting", "done")


class Tickets(Backend):
    """Skips what it cannot find, and says so."""

    def stock(self):
        keys = [f"T-{self.number}{n}00" for n in range(1, 6)]
        rows = [
            {"id": key, "title": self.chance.choice(WORDS), "status": self.chance.choice(STATES)}
            for key in keys
        ]
        return {"tickets": {row["id"]: row for row in rows}}

    def some(self, chance):
        keys = chance.sample([f"T-{self.number}{n}00" for n in range(1, 6)], chance.randint(1, 3))
        return keys + [f"X-{chance.randint(1000, 9999)}"] * (chance.random() < 0.25)

    def look(self, chance):
        keys = [f"T-{self.number}{n}00" for n in range(1, 6)]
        return [("get_tickets", {"ids": chance.sample(keys, 5) + self.some(chance)[3:]})]

    def act(self, chance):
        ids, status = self.some(chance), chance.choice(STATES)
        updates = [{"id": key, "status": chance.choice(STATES)} for key in ids]
        new = [{"title": word, "status": "open"} for word in chance.sample(WORDS, len(ids))]
        return chance.choice(
            [
                ("bulk_update", {"items": updates}),
                ("set_status", {"ids": ids, "status": status}),
                ("delete_tickets", {"ids": ids}),
                ("add_tickets", {"tickets": new}),
            ]
        )

    def split(self, keys):
        held = self.data["tickets"]
        return [key for key in keys if key in held], [key for key in keys if key not in held]

    def get_tickets(self, ids):
        found = [self.data["tickets"][key] for key in self.split(ids)[0]]
        return {"tickets": found, "count": len(found)}

    def bulk_update(self, items):
        done, lost = self.split([item["id"] for item in items])
        for item in (item for item in items if item["id"] in done):
            self.data["tickets"][item["id"]] |= item
        return {"updated": [self.data["tickets"][key] for key in done], "not_found": lost}

    def set_status(self, ids, status):
        done, lost = self.split(ids)
        for key in done:
            self.data["tickets"][key]["status"] = status
        return {
            "changed": done,
            "failed": [{"id": key, "reason": "no such ticket"} for key in lost],
        }

    def delete_tickets(self, ids):
        done, lost = self.split(ids)
        for key in done:
            del self.data["tickets"][key]
        return {"deleted_count": len(done), "missing": lost}

    def add_tickets(self, tickets):
        made = [{"id": f"N-{self.chance.randint(10**5, 10**6 - 1)}"} | one for one in tickets]
        self.data["tickets"] |= {one["id"]: one for one in made}
        return made

    def state(self):
        rows = self.data["tickets"].values()
        return sorted(
            (row["id"] * (row["id"][0] == "T"), row["title"], row["status"]) for row in rows
        )


class AllOrNothing(Tickets):
    """Refuses the whole call for one unknown id, and gives records in its own order."""

    def check(self, keys):
        for key in keys:
            if key not in self.data["tickets"]:
                raise Refused(f"ticket {key} not found")

    def get_tickets(self, ids):
        return [row for key, row in self.data["tickets"].items() if key in ids]

    def bulk_update(self, items):
        self.check(item["id"] for item in items)
        return {"ok": True, "updated": len(super().bulk_update(items)["updated"])}

    def set_status(self, ids, status):
        self.check(ids)
        super().set_status(ids, status)
        return f"Set {len(ids)} ticket(s) to {status}."

    def delete_tickets(self, ids):
        self.check(ids)
        super().delete_tickets(ids)
        return "Deleted."

    def add_tickets(self, tickets):
        return {"created": super().add_tickets(tickets)}


class ItemByItem(Tickets):
    """Gives an entry for each item, which says whether it worked."""

    def get_tickets(self, ids):
        return {key: self.data["tickets"].get(key) for key in ids}

    def entries(self, keys, done):
        failure = {"success": False, "error": "Ticket not found"}
        return {
            "results": [{"id": k} | ({"success": True} if k in done else failure) for k in keys]
        }

    def bulk_update(self, items):
        done = [row["id"] for row in super().bulk_update(items)["updated"]]
        return self.entries([item["id"] for item in items], done)

    def set_status(self, ids, status):
        return self.entries(ids, super().set_status(ids, status)["changed"])

    def delete_tickets(self, ids):
        done = self.split(ids)[0]
        super().delete_tickets(ids)
        return self.entries(ids, done)


BATCHES = [Tickets, AllOrNothing, ItemByItem]


def score(kind, numbers):
    """Learn from one run of each task, and count how other runs' answers and verdicts fare."""

    def real(calls):
        return [ToolCall(*one, answered=True) for one in calls]

    stored = [real(play(kind, number, 0)[0]) for number in numbers]
    rules, counts, wrong = learned(stored), Counter(), []
    for number, recorded in zip(numbers, stored, strict=True):
        gold, (_, wanted, goal) = environment(rules, recorded), play(kind, number, "gold")
        for step in wanted:
            gold.call(*step)
        for trial, acts in enumerate([wanted, wanted[::-1], None], 1):
            calls, _, state = play(kind, number, trial, acts)
            simulated = environment(rules, recorded)
            for call in real(calls):
                answer = simulated.call(call.name, call.arguments)
                counts[fidelity(answer, call)] += 1
                wrong += [(call, answer)] * (fidelity(answer, call) == "wrong")
            verdict = simulated.outcome.same_as(gold.outcome)
            is_right = verdict == (state == goal)
            counts["undecided" if verdict is None else "agrees" if is_right else "disagrees"] += 1
            wrong += [(verdict, real(calls), wanted)] * (verdict is not None and not is_right)
    return rules, counts, wrong
