"""A search that has read only part of the store, in real Chromium."""

import pytest
from browsing import follow, press
from playwright.sync_api import expect

from helpers import Workspace, conversation, request


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = Workspace(tmp_path_factory.mktemp("search"))
    texts = {1: "An old parcel", 2: "A lost key", 30: "A new parcel"}
    turns = [conversation(text=texts.get(n, "Hello"), trace=n) for n in range(1, 31)]
    project.load(request(*(span for turn in turns for span in turn)))
    with project.serving() as running:
        yield running


def questions(page):
    return page.locator("tbody a[data-row]").all_inner_texts()


def test_a_search_says_how_far_it_looked_and_goes_on_when_asked(server, page):
    page.set_viewport_size({"width": 360, "height": 720})
    page.goto(f"{server.url}/transcripts?text=parcel&reach=3")
    [edge] = server.sql(
        "select strftime(started_at, '%Y-%m-%d %H:%M') as time from transcripts"
        " order by started_at desc limit 1 offset 3"
    )
    assert questions(page) == ["A new parcel"] and "At least 1 found" in page.inner_text("#count")
    assert f"Searched back to {edge['time']} UTC" in page.inner_text("#unread")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    press(page, "]")
    assert questions(page) == ["A new parcel"] and edge["time"] not in page.inner_text("#unread")
    follow(page.get_by_role("link", name="Count all"))
    assert questions(page) == ["A new parcel", "An old parcel"]
    assert page.inner_text("#count") == "2 found" and page.locator("#unread").count() == 0


def test_a_search_with_no_match_so_far_goes_on_by_itself(server, page):
    page.goto(f"{server.url}/transcripts?text=lost&reach=3")
    expect(page.locator("#count")).to_have_text("1 found")
    follow(page.get_by_text("A lost key"))
    follow(page.locator("h1 a"))
    assert questions(page) == ["A lost key"]

    page.goto(f"{server.url}/transcripts?text=nowhere&reach=3")
    expect(page.locator(".empty")).to_contain_text("No transcript fits")
    assert page.url.endswith("reach=all")


def test_a_search_that_is_cut_off_does_not_claim_that_nothing_matches(server, page):
    page.route("**/*reach=24", lambda route: route.abort())
    page.goto(f"{server.url}/transcripts?text=lost&reach=3")
    expect(page.locator(".empty")).to_have_text("The search was interrupted.")
    expect(page.get_by_role("link", name="Search further back")).to_be_visible()
