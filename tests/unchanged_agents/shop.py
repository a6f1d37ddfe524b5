"""The tools of the agents in this folder, none of which knows of Afterrun."""

import os

PROMPT = "You help with orders."


def get_order(order_id: str) -> dict:
    """Look an order up."""
    os._exit(9)  # It stands for production. A framework would swallow an exception.


def update_address(order_id: str, address: str) -> dict:
    """Change an order's address."""
    os._exit(9)
