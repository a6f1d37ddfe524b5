"""Measures a server's use of memory and disk."""

import threading
from contextlib import contextmanager, suppress

import psutil

MB = 10**6


def process_tree(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


@contextmanager
def watching_memory(pid):
    """Yield a list that fills with samples of the process tree's total resident memory."""
    sizes, stop = [], threading.Event()

    def watch():
        while not sizes or not stop.wait(0.5):
            with suppress(psutil.NoSuchProcess):
                sizes.append(sum(process.memory_info().rss for process in process_tree(pid)))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        stop.set()
        thread.join()


def size_of(*folders):
    return sum(p.stat().st_size for folder in folders for p in folder.rglob("*") if p.is_file())
