"""Small backends whose tools are not plain reads and updates, with seeded runs on each.

`look` and `act` choose calls at random, so the runs hold refusals and writes that change nothing.
"""

import copy
import random
import uuid
from datetime import UTC, datetime, timedelta

from worlds import Refused

WORDS = "amber birch cedar delta ember flint grove heron ivory juniper".split()


class Backend:
    def __init__(self, number):
        self.number, self.chance = number, random.Random(number)
        self.clock = datetime(2026, 5, 1, tzinfo=UTC) + timedelta(hours=number)
        self.data = self.stock()

    def call(self, name, arguments):
        self.clock += timedelta(minutes=self.chance.randint(1, 9))
        try:
            return copy.deepcopy(getattr(self, name)(**copy.deepcopy(arguments)))
        except Refused as refusal:
            return {"error": str(refusal)}

    def now(self):
        return self.clock.strftime("%Y-%m-%dT%H:%M:%SZ")

    def find(self, table, key):
        if key not in self.data[table]:
            raise Refused(f"{key} not found")
        return self.data[table][key]

    def state(self):
        return self.data


class Documents(Backend):
    """A backend of files, whose tools answer in JSON."""

    def stock(self):
        texts = (" ".join(self.chance.sample(WORDS, 4)) for _ in range(3))
        return {"files": {f"p{self.number}/{n}.md": text for n, text in enumerate(texts)}}

    def read_file(self, path):
        return {"path": path, "content": self.find("files", path)}

    def list_files(self):
        return sorted(self.data["files"])

    def write_file(self, path, content):
        self.data["files"][path] = content
        return {"ok": True, "bytes": len(content)}

    def edit_file(self, path, old, new):
        if old not in self.find("files", path):
            raise Refused("the text is not in the file")
        self.data["files"][path] = self.data["files"][path].replace(old, new)
        return {"ok": True}

    def move_file(self, source, target):
        self.find("files", source)
        self.data["files"][target] = self.data["files"].pop(source)
        return {"ok": True}

    def look(self, chance):
        return [("list_files", {}), *(("read_file", {"path": p}) for p in self.data["files"])]

    def act(self, chance):
        path = chance.choice(sorted(self.data["files"]))
        old, new = chance.choice([*self.data["files"][path].split(), "zinc"]), chance.choice(WORDS)
        rewritten = self.data["files"][path].replace(old, new)
        return chance.choice(
            [
                ("edit_file", {"path": path, "old": old, "new": new}),
                ("write_file", {"path": path, "content": rewritten}),
                ("move_file", {"source": path, "target": f"p{self.number}/{new}.md"}),
            ]
        )


class Cache(Backend):
    """A backend of keys with bare values."""

    def stock(self):
        return {f"{word}:{self.number}": self.chance.randint(1, 9) for word in WORDS[:3]}

    def get(self, key):
        return self.data.get(key)

    def set(self, key, value):
        self.data[key] = value
        return "OK"

    def incr(self, key):
        self.data[key] = self.data.get(key, 0) + 1
        return self.data[key]

    def get_and_delete(self, key):
        return self.data.pop(key, None)

    def look(self, chance):
        return [("get", {"key": f"{word}:{self.number}"}) for word in WORDS[:3]]

    def act(self, chance):
        key = {"key": f"{chance.choice(WORDS[:3])}:{self.number}"}
        setting = ("set", key | {"value": chance.randint(1, 9)})
        return chance.choice([setting, ("incr", key), ("get_and_delete", key)])


class Cart(Backend):
    """A backend whose tools name no record, and whose total follows from the items."""

    def stock(self):
        return {"items": {"SKU-10": 1}, "orders": []}

    def view_cart(self):
        items = [{"sku": sku, "qty": qty} for sku, qty in sorted(self.data["items"].items())]
        return {"items": items, "total": sum(int(i["sku"][4:]) * i["qty"] for i in items)}

    def add_to_cart(self, sku, qty):
        self.data["items"][sku] = self.data["items"].get(sku, 0) + qty
        return {"success": True}

    def empty_cart(self):
        self.data["items"] = {}
        return {"success": True}

    def check_out(self):
        if not self.data["items"]:
            raise Refused("the cart is empty")
        total = self.view_cart()["total"]
        self.data = {"items": {}, "orders": [*self.data["orders"], self.data["items"]]}
        return {"order_id": str(uuid.UUID(int=self.chance.getrandbits(128))), "total": total}

    def look(self, chance):
        return [("view_cart", {})]

    def act(self, chance):
        item = {"sku": f"SKU-{chance.randint(10, 13)}", "qty": chance.randint(1, 2)}
        return chance.choice([("add_to_cart", item)] * 2 + [("empty_cart", {}), ("check_out", {})])


class Inbox(Backend):
    """A backend with reads that write, and with a read whose name sounds like a write."""

    def stock(self):
        keys = [f"M-{self.number}{n}0" for n in range(3)]
        mail = [{"id": key, "subject": self.chance.choice(WORDS), "unread": True} for key in keys]
        return {"mail": {one["id"]: one | {"folder": "inbox"} for one in mail}}

    def list_messages(self):
        return list(self.data["mail"].values())

    def read_message(self, message_id):
        self.find("mail", message_id)["unread"] = False
        return self.data["mail"][message_id]

    def open_headers(self, message_id):
        return {"size": len(self.find("mail", message_id)["subject"]), "spam_score": 0.1}

    def manage_message(self, message_id, action):
        found = self.find("mail", message_id)
        if action == "trash":
            del self.data["mail"][message_id]
        elif action == "archive":
            found["folder"] = "archive"
        return found

    def look(self, chance):
        return [("list_messages", {})]

    def act(self, chance):
        key = {"message_id": f"M-{self.number}{chance.randrange(3)}0"}
        managing = ("manage_message", key | {"action": chance.choice(["show", "archive", "trash"])})
        return chance.choice([("read_message", key), ("open_headers", key), managing])


class Rooms(Backend):
    """A backend with random ids, a moving clock, and a refusal that no short condition states."""

    def stock(self):
        self.room, self.data = f"R-{100 + self.number}", {"bookings": {}}
        for hour in (9, 13):
            self.create_booking(self.room, hour, self.chance.choice(WORDS))
        self.first = list(self.data["bookings"])
        return self.data

    def list_bookings(self, room):
        return [one for one in self.data["bookings"].values() if one["room"] == room]

    def _free(self, hour):
        if any(one["hour"] == hour for one in self.data["bookings"].values()):
            raise Refused("the room is taken then")

    def create_booking(self, room, hour, title):
        self._free(hour)
        key = str(uuid.UUID(int=self.chance.getrandbits(128)))
        made = {"id": key, "room": room, "hour": hour, "title": title, "changed_at": self.now()}
        return self.data["bookings"].setdefault(key, made)

    def rename_booking(self, booking_id, title):
        self.find("bookings", booking_id).update(title=title, changed_at=self.now())
        return self.data["bookings"][booking_id]

    def cancel_booking(self, booking_id):
        self.find("bookings", booking_id)
        del self.data["bookings"][booking_id]
        return {"ok": True}

    def state(self):
        return sorted((one["hour"], one["title"]) for one in self.data["bookings"].values())

    def look(self, chance):
        return [("list_bookings", {"room": self.room})]

    def act(self, chance):
        key, title = {"booking_id": chance.choice(self.first)}, {"title": chance.choice(WORDS)}
        creating = ("create_booking", {"room": self.room, "hour": chance.randint(9, 14)} | title)
        return chance.choice([creating, ("rename_booking", key | title), ("cancel_booking", key)])


class Wallets(Backend):
    """A backend with an upsert, and a write that also changes a record that it does not name."""

    def stock(self):
        self.user, self.keys = f"U-{100 + self.number}", [f"O-{self.number}{n}5" for n in range(2)]
        order = {"user_id": self.user, "status": "paid"}
        return {
            "users": {self.user: {"user_id": self.user, "credit": self.number, "tags": []}},
            "orders": {
                key: {"order_id": key, **order, "amount": self.chance.randint(5, 90)}
                for key in self.keys
            },
        }

    def get_user(self, user_id):
        return self.find("users", user_id)

    def get_order(self, order_id):
        return self.find("orders", order_id)

    def refund_order(self, order_id):
        if (order := self.find("orders", order_id))["status"] != "paid":
            raise Refused("only a paid order can be refunded")
        order["status"] = "refunded"
        self.data["users"][self.user]["credit"] += order["amount"]
        return {"ok": True}

    def refund_quote(self, order_id):
        return {"amount": self.find("orders", order_id)["amount"], "days": 3}

    def add_tag(self, user_id, tag):
        user = self.find("users", user_id)
        user["tags"] = sorted({*user["tags"], tag})
        return {"ok": True}

    def look(self, chance):
        orders = [("get_order", {"order_id": key}) for key in self.keys]
        return [("get_user", {"user_id": self.user}), *orders]

    def act(self, chance):
        key = {"order_id": chance.choice(self.keys)}
        tagging = ("add_tag", {"user_id": self.user, "tag": chance.choice(WORDS[:3])})
        return chance.choice([("refund_order", key), ("refund_quote", key), tagging])


BACKENDS = [Documents, Cache, Cart, Inbox, Rooms, Wallets]


def play(kind, number, trial, acts=None):
    """Play one seeded run on a backend of this kind.

    Return all its calls with their results, the calls that `act` chose or `acts` gave, and the
    final state.
    """
    backend, chance, calls, made = kind(number), random.Random(f"{number}/{trial}"), [], []
    backend.chance.seed(f"ids and times of {number}/{trial}")

    def make(*planned):
        calls.extend((name, given, backend.call(name, given)) for name, given in planned)

    make(*backend.look(chance))
    for step in range(chance.randint(1, 2) if acts is None else len(acts)):
        made.append(backend.act(chance) if acts is None else acts[step])
        make(made[-1])
        if chance.random() < 0.6:
            make(*backend.look(chance))
    return calls, made, backend.state()
