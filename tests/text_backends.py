"""One shop behind tools that word their results in many ways, and an airline's help desk.

Only the wording differs between the shops, so each must give the verdicts that JSON would.
"""

import csv
import datetime as dt
import io
import json
import random
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal

import pydantic
import yaml

from worlds import PEOPLE, Refused

GOODS = ["Desk lamp", "Oak shelf (large)", "Kettle", "USB hub 4 port", "Rug, blue", "Café chair"]


class Shop:
    """Answers in JSON. A subclass words `one` order, `many` orders and a `made` order."""

    def __init__(self, number):
        chance = random.Random(number)
        self.customer, self.serial = f"C-{number + 310}", 7000 + 100 * number
        self.orders = {}
        for status in ("pending", "pending", "shipped"):
            self._add(chance.choice(GOODS), chance.randint(1, 9), chance.choice(PEOPLE), status)
        for order in self.orders.values():
            order["total"] = chance.randint(500, 250_000) / 100
            order["due"] = chance.choice([None, f"2026-04-{chance.randint(10, 28)}"])

    def _add(self, product, quantity, recipient, status):
        self.serial += 1
        key = self.key(self.serial)
        self.orders[key] = {
            "order_id": key,
            "product": product,
            "quantity": quantity,
            "recipient": recipient,
            "status": status,
            "total": 0.0,
            "due": None,
        }
        return self.orders[key]

    def key(self, serial):
        return f"ORD-{serial}"

    def call(self, name, arguments):
        try:
            return getattr(self, name)(**arguments)
        except Refused as refusal:
            return f"Error: {refusal}"

    def _find(self, order_id):
        if order_id not in self.orders:
            raise Refused(f"order {order_id} not found")
        return self.orders[order_id]

    def get_order(self, order_id):
        return self.one(deepcopy(self._find(order_id)))

    def list_orders(self, customer_id, status=None):
        found = [one for one in self.orders.values() if status in (None, one["status"])]
        return self.many(deepcopy(found), customer_id)

    def create_order(self, customer_id, product, quantity, recipient):
        return self.made(deepcopy(self._add(product, quantity, recipient, "pending")))

    def update_order(self, order_id, **changes):
        self._find(order_id).update(changes)
        return f"Order {order_id} was updated."

    def cancel_order(self, order_id):
        self._find(order_id)["status"] = "cancelled"
        return f"Cancelled order {order_id}."

    def one(self, order):
        return order

    def many(self, orders, customer):
        return orders

    def made(self, order):
        return self.one(order)

    def state(self):
        return list(self.orders.values())

    def look(self, chance):
        key = chance.choice(list(self.orders))
        wanted = {"status": chance.choice(["pending", "cancelled"])}
        mine = {"customer_id": self.customer}
        return [
            ("list_orders", mine),
            ("get_order", {"order_id": key}),
            ("list_orders", mine | wanted),
        ]

    def act(self, chance):
        key = {"order_id": chance.choice(list(self.orders)[:2])}
        new = {"product": chance.choice(GOODS[:2]), "quantity": 2, "recipient": PEOPLE[0]}
        return chance.choice(
            [
                ("update_order", key | {"quantity": chance.randint(11, 12)}),
                ("update_order", key | {"recipient": chance.choice(PEOPLE[:2])}),
                ("cancel_order", key),
                ("create_order", {"customer_id": self.customer} | new),
            ]
        )


class Lines(Shop):
    def one(self, order):
        due = f"\nDue date: {order['due']}" if order["due"] else ""
        return (
            "Order ID: {order_id}\nProduct: {product}\nQuantity: {quantity}\n"
            "Recipient: {recipient}\nStatus: {status}\nTotal: ${total:,.2f}"
        ).format_map(order) + due

    def many(self, orders, customer):
        return "\n---\n".join(map(self.one, orders)) or "No orders found."

    def made(self, order):
        return f"Order placed successfully! Your order number is {order['order_id']}."


class Bullets(Shop):
    def key(self, serial):
        return serial

    def one(self, order):
        return (
            "### Order {order_id}: {product}\n\n**Status**: {status}\n**Quantity**: {quantity}\n"
            "**Recipient**: {recipient}\n**Total**: {total:.2f} EUR\n**Due**: {due}\n"
        ).format_map(order)

    def many(self, orders, customer):
        lines = [
            "{n}. [{status}] {quantity} x {product} for {recipient} (#{order_id})".format(
                n=n, **one
            )
            + (f" - due {one['due']}" if one["due"] else "")
            for n, one in enumerate(orders, 1)
        ]
        count = f"{len(orders)} order{'s' * (len(orders) != 1)}"
        return "\n".join([f"{count} for customer {customer}:", "", *lines])

    def made(self, order):
        return "Created order #{order_id} for {recipient}".format_map(order)


class Pairs(Shop):
    def key(self, serial):
        return str(serial)

    def one(self, order):
        return " | ".join(f"{name}: {value}" for name, value in order.items())

    def many(self, orders, customer):
        return "".join(f"- {self.one(order)}\n" for order in orders) + f"\nTotal: {len(orders)}"


class Nested(Lines):
    def many(self, orders, customer):
        entry = "{n}. **{product}** ({order_id})\n   - Status: {status}\n   - Quantity: {quantity}"
        entries = [entry.format(n=n, **one) for n, one in enumerate(orders, 1)]
        if not orders:
            return f"Customer {customer} has no such orders."
        return "\n\n".join(["# Orders", *entries, "Use get_order for details."])


class Markdown(Lines):
    def many(self, orders, customer):
        row = "| {order_id} | {product} | {quantity} | {status} | ${total:,.2f} |"
        head = ["| Order ID | Product | Quantity | Status | Total |", "|---|---|---|---|---|"]
        return "\n".join(
            [f"Found {len(orders)} order(s).", "", *head, *map(row.format_map, orders)]
        )


class Csv(Shop):
    def many(self, orders, customer):
        file = io.StringIO()
        writer = csv.DictWriter(file, list(self.state()[0]))
        writer.writeheader()
        writer.writerows(orders)
        return file.getvalue()


class Yaml(Shop):
    def one(self, order):
        return yaml.safe_dump(order, sort_keys=False, allow_unicode=True)

    def many(self, orders, customer):
        return self.one({"orders": orders})


@dataclass
class Order:
    order_id: str
    product: str
    quantity: int
    recipient: str
    status: str
    total: Decimal
    due: dt.date | None


class Dataclasses(Shop):
    def typed(self, order):
        due = order["due"] and dt.date.fromisoformat(order["due"])
        return Order(**order | {"total": Decimal(f"{order['total']:.2f}"), "due": due})

    def one(self, order):
        return repr(self.typed(order))

    def many(self, orders, customer):
        return repr(list(map(self.typed, orders)))


class Models(Dataclasses):
    Model = pydantic.create_model("Order", **Order.__annotations__)

    def typed(self, order):
        return self.Model(**vars(super().typed(order)))

    def one(self, order):
        return str(self.typed(order))


class Fenced(Shop):
    def one(self, order):
        return f"Here is the order:\n```json\n{json.dumps(order, indent=2)}\n```"

    def many(self, orders, customer):
        return "\n".join(json.dumps(order, indent=2) for order in orders)


class Structured(Lines):
    """Like a FastMCP server, whose `structuredContent` holds a text under the key `result`."""

    def call(self, name, arguments):
        return {"result": super().call(name, arguments)}


class Printed(Lines):
    """Like an agent that gives its model `str(result)` of an MCP call."""

    def call(self, name, arguments):
        text = super().call(name, arguments)
        block = f"TextContent(type='text', text={text!r}, annotations=None, meta=None)"
        failed = text.startswith("Error")
        return (
            f"meta=None content=[{block}] structuredContent={ {'result': text} } isError={failed}"
        )


SHOPS = [
    Lines,
    Bullets,
    Pairs,
    Nested,
    Markdown,
    Csv,
    Yaml,
    Dataclasses,
    Models,
    Fenced,
    Structured,
    Printed,
]


class Airline:
    """Answers in sentences, like the tools of the OpenAI Agents SDK's customer service example."""

    ANSWERS = (
        "You may bring one bag. It must weigh under 50 pounds and fit 22 x 14 x 9 inches.",
        "There are 120 seats on the plane. Exit rows are 4 and 16, and rows 5-8 have extra room.",
        "Wifi is free on board: join Airline-Wifi",
    )

    def __init__(self, number):
        chance = random.Random(number)
        self.code, self.flight = f"LL{number}EZ6", f"FLT-{number + 120}"
        self.booking = {"seat": f"{chance.randint(1, 30)}C", "name": chance.choice(PEOPLE)}
        self.status, self.gate = chance.choice(["on time", "delayed"]), f"A{chance.randint(1, 40)}"

    def call(self, name, arguments):
        return getattr(self, name)(**arguments)

    def faq_lookup_tool(self, question):
        return self.ANSWERS[0 if "bag" in question else 1 if "seats" in question else 2]

    def flight_status_tool(self, flight_number):
        return (
            f"Flight {flight_number} is {self.status} and scheduled to depart at gate {self.gate}."
        )

    def get_booking(self, confirmation_number):
        return (
            f"Booking {confirmation_number} for {self.booking['name']} is on flight {self.flight}, "
            f"seat {self.booking['seat']}."
        )

    def update_seat(self, confirmation_number, new_seat):
        self.booking["seat"] = new_seat
        return f"Updated seat to {new_seat} for confirmation number {confirmation_number}"

    def state(self):
        return self.booking

    def look(self, chance):
        question = chance.choice(["Can I bring a bag?", "How many seats are there?", "Any wifi?"])
        return [
            ("get_booking", {"confirmation_number": self.code}),
            ("faq_lookup_tool", {"question": question}),
            ("flight_status_tool", {"flight_number": self.flight}),
        ]

    def act(self, chance):
        seat = chance.choice(["12A", "14F", "31D"])
        return "update_seat", {"confirmation_number": self.code, "new_seat": seat}


def play(kind, number, trial):
    """Return a seeded run's calls with their results, and the state that it ends in."""
    backend, chance, calls = kind(number), random.Random(f"{number}/{trial}"), []

    def make(*planned):
        calls.extend((name, given, backend.call(name, given)) for name, given in planned)

    make(*backend.look(chance))
    for _ in range(chance.randint(1, 2)):
        make(backend.act(chance), *backend.look(chance))
    return calls, backend.state()
