"""Creates readers.db, which stands in for the publisher's real database."""

import sqlite3
from contextlib import closing

SCRIPT = """
DROP TABLE IF EXISTS subscriptions;
DROP TABLE IF EXISTS readers;
CREATE TABLE readers (id INTEGER PRIMARY KEY, name TEXT NOT NULL, email TEXT NOT NULL UNIQUE);
CREATE TABLE subscriptions (
    id INTEGER PRIMARY KEY,
    reader_id INTEGER NOT NULL REFERENCES readers (id),
    magazine TEXT NOT NULL,
    status TEXT NOT NULL CHECK (status IN ('active', 'cancelled'))
);
INSERT INTO readers VALUES
    (1, 'Imani Okafor', 'imani.okafor@example.com'),
    (2, 'Tomas Lindgren', 'tomas.lindgren@example.com'),
    (3, 'Priya Raman', 'priya.raman@example.com'),
    (4, 'Marta Kowalska', 'marta.kowalska@example.com'),
    (5, 'Diego Herrera', 'diego.herrera@example.com');
INSERT INTO subscriptions VALUES
    (11, 1, 'Gardening', 'active'),
    (12, 2, 'Sailing', 'active'),
    (13, 3, 'Baking', 'cancelled'),
    (14, 4, 'Sailing', 'active'),
    (15, 4, 'Gardening', 'active'),
    (16, 5, 'Baking', 'active');
"""

if __name__ == "__main__":
    with closing(sqlite3.connect("readers.db")) as database:
        database.executescript(SCRIPT)
