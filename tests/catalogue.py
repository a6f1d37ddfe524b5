"""A real service with a search whose matching, order and limit are chosen by chance."""

import random
from copy import deepcopy

from recorded import call

MATCHES = {
    "equal": lambda held, asked: held == asked,
    "any case": lambda held, asked: held.lower() == asked.lower(),
    "phrase": lambda held, asked: asked.lower() in held.lower(),
    "words": lambda held, asked: all(word in held.lower() for word in asked.lower().split()),
}
TITLES = ["Blue river", "River song", "Old blue door", "Door", "Night song", "Long night river"]
ROOMS = ["North", "North wing", "Cellar"]


class Catalogue:
    def __init__(self, seed):
        draw = random.Random(seed)
        self.title, self.room = draw.choice(["phrase", "words"]), draw.choice([*MATCHES][:3])
        self.includes_end = draw.random() < 0.6
        self.order = draw.choice(["rising", "falling", "as stored"])
        self.limit = draw.choice([None, 5, 10])
        self.usual_state = draw.choice([None, None, "shelved"])
        self.rows = [
            {
                "lotRef": f"L-{draw.randrange(10**6):06}",
                "title": draw.choice(TITLES),
                "room": draw.choice(ROOMS),
                "state": draw.choice(["shelved", "shelved", "lent"]),
                "acquired": day(draw.randint(1, 28)),
                "price": draw.randint(1, 60),
            }
            for _ in range(24)
        ]

    def copy(self):
        return deepcopy(self)

    def ask(self, tool, arguments):
        return call(tool, deepcopy(getattr(self, tool)(**arguments)), **arguments)

    def searchLots(self, text=None, room=None, state=None, since="", until="9", maxPrice=99):
        state = state or self.usual_state
        rows = [
            row
            for row in self.rows
            if text is None or MATCHES[self.title](row["title"], text)
            if room is None or MATCHES[self.room](row["room"], room)
            if state in (None, row["state"]) and row["price"] <= maxPrice
            if since <= row["acquired"] < until + "~" * self.includes_end
        ]
        if self.order != "as stored":
            rows.sort(key=lambda row: row["acquired"], reverse=self.order == "falling")
        return {"lots": rows[: self.limit]}

    def updateLot(self, lotRef, room):
        [row] = [row for row in self.rows if row["lotRef"] == lotRef]
        row["room"] = room
        return row

    def deleteLot(self, lotRef):
        self.rows = [row for row in self.rows if row["lotRef"] != lotRef]
        return "Lot deleted."

    def converse(self, draw, searches, filters, writes=0.3):
        """Return the calls of an agent that searches, and sometimes changes what it found."""
        calls = []
        for _ in range(searches):
            calls.append(self.ask("searchLots", some_filters(draw, filters)))
            if (found := calls[-1].result["lots"]) and draw.random() < writes:
                key = {"lotRef": draw.choice(found)["lotRef"]}
                moved = ("updateLot", key | {"room": draw.choice(ROOMS)})
                calls.append(self.ask(*draw.choice([moved, ("deleteLot", key)])))
        return calls


def day(number):
    return f"2031-03-{number:02}"


def some_filters(draw, share):
    start = draw.randint(1, 24)
    options = {
        "text": draw.choice(["river", "Blue river", "river blue", "song", "DOOR", "night river"]),
        "room": draw.choice([*ROOMS, *ROOMS, "north", "wing"]),
        "state": draw.choice(["shelved", "lent"]),
        "maxPrice": draw.randint(10, 60),
    }
    dates = {"since": day(start), "until": day(min(28, start + draw.randint(1, 9)))}
    return {name: v for name, v in options.items() if draw.random() < share} | {
        name: v for name, v in dates.items() if draw.random() < 0.8
    }
