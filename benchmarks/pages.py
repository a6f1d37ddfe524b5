"""How long the web page takes in Chromium, with a large store and with a long transcript.

python -m benchmarks.pages [--transcripts N] [--keep FOLDER]
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks import reads, served, workload

DAYS = 30
LONG_CALLS = 2000
LOADS = 5
_AFTER_NEXT_FRAME = """() => new Promise(done =>
    requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"""


def add_long_transcript(server):
    graded, start = server.graded(), time.time_ns() - DAYS * 86400 * 10**9
    long = workload.request(random.Random(2), [start], rounds=LONG_CALLS // 2, with_history=False)
    workload.export(server.port, long)
    server.wait_for(graded + 1)


def addresses(server):
    long, usual = server.sql("select id, input from transcripts order by llm_calls desc limit 2")
    order = usual["input"].split()[0]
    return {
        "Overview of 30 days": "/",
        "Transcripts": "/transcripts",
        "Transcripts, page 1,000": "/transcripts?page=1000",
        "By verdict and tool": "/transcripts?verdict=fail&tool=update_address",
        "By a common word": f"/transcripts?text={workload.WORDS[0]}",
        "By a rare word": f"/transcripts?text={order}",
        "One transcript": f"/transcripts/{usual['id']}",
        f"One of {LONG_CALLS:,} tool calls and as many model calls": f"/transcripts/{long['id']}",
        "Review": "/review",
        "SQL over grade_trends": "/sql?q=from+grade_trends",
    }


def measure(server):
    print("| Page | First load | Median | Of that, the server |\n|---|---|---|---|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        for name, address in addresses(server).items():
            drawn, waited = [], []
            for _ in range(LOADS):
                reply = page.goto(f"http://127.0.0.1:{server.port}{address}")
                if not reply.ok:
                    raise RuntimeError(page.inner_text("main"))
                drawn.append(page.evaluate(_AFTER_NEXT_FRAME))
                waited.append(reply.request.timing["responseStart"])
            figures = drawn[0], statistics.median(drawn), statistics.median(waited)
            print(f"| {name} | {' | '.join(f'{ms:,.0f} ms' for ms in figures)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--transcripts", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="Keep the project here, to measure it again.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if is_new := not (folder / ".afterrun").exists():
            reads.fill(folder, options.transcripts, DAYS)
        with served.serving(folder) as server:
            if is_new:
                add_long_transcript(server)
            measure(server)


if __name__ == "__main__":
    main()
