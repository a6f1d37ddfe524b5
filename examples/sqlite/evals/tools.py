"""The real shop, on a database in memory, as the environment of every task."""

import afterrun
from shop import SCHEMA, Shop

KEYS = {"orders": "order_id", "stock": "sku"}


class Backend:
    def __init__(self, seed: dict) -> None:
        self.shop = Shop(":memory:")
        self.shop.db.executescript(SCHEMA)
        for table in KEYS:
            columns = [row["name"] for row in self.shop.db.execute(f"pragma table_info({table})")]
            rows = [[record.get(c) for c in columns] for record in seed.get(table, {}).values()]
            marks = ", ".join("?" * len(columns))
            self.shop.db.executemany(f"insert into {table} values ({marks})", rows)

    def call(self, name: str, arguments: dict) -> dict:
        tools = {"get_order": self.shop.get_order, "cancel_order": self.shop.cancel_order}
        try:
            return tools[name](**arguments)
        except ValueError as refusal:
            raise afterrun.ToolError(str(refusal)) from None

    def state(self) -> dict:
        return {
            table: {row[key]: dict(row) for row in self.shop.db.execute(f"select * from {table}")}
            for table, key in KEYS.items()
        }

    def close(self) -> None:
        self.shop.db.close()
