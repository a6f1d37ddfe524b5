"""A scripted agent, which cancels the order that the customer names."""

import re

import afterrun
from shop import Shop


@afterrun.tool
def cancel_order(order_id: str) -> dict:
    return Shop("production.db").cancel_order(order_id)


def answer(message: str) -> str:
    order = cancel_order(re.findall(r"A-\d+", message)[0])
    return f"Order {order['order_id']} is {order['status']}."
