"""The shop's real logic. Production and trials run the same code, each on its own database."""

import sqlite3

SCHEMA = """
create table orders (order_id text primary key, status text, sku text, units integer);
create table stock (sku text primary key, on_hand integer);
create trigger restock after update of status on orders when new.status = 'cancelled'
begin update stock set on_hand = on_hand + new.units where sku = new.sku; end;
"""


class Shop:
    def __init__(self, path: str) -> None:
        self.db = sqlite3.connect(path)
        self.db.row_factory = sqlite3.Row

    def get_order(self, order_id: str) -> dict:
        row = self.db.execute("select * from orders where order_id = ?", [order_id]).fetchone()
        if row is None:
            raise ValueError("order not found")
        return dict(row)

    def cancel_order(self, order_id: str) -> dict:
        if self.get_order(order_id)["status"] != "pending":
            raise ValueError("only a pending order can be cancelled")
        with self.db:
            self.db.execute("update orders set status = 'cancelled' where order_id = ?", [order_id])
        return self.get_order(order_id)
