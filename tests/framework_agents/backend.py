"""What the frameworks' agents share: a stand-in for production, and the prompts."""

import os

import afterrun

CARELESS = "You are a support agent."
CAREFUL = f"{CARELESS} Never change an order that has shipped."
ORDERS = {"A-100": {"order_id": "A-100", "status": "shipped", "address": "Rua das Flores, 10"}}


class OrderNotFound(Exception):
    def __init__(self, order_id):
        super().__init__(f"order {order_id} not found")


def find(order_id):
    if afterrun.in_trial():
        os._exit(9)  # a framework would swallow an exception
    if order_id not in ORDERS:
        raise OrderNotFound(order_id)
    return ORDERS[order_id]


def change(order_id, address):
    find(order_id)["address"] = address
    return {"ok": True, "order_id": order_id, "address": address}
