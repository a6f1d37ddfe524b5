"""The wait before a model is asked again, in a trial and in the judge queue."""

from afterrun.llm import Unavailable, backoff

OUTAGE = Unavailable("503")


def test_the_wait_doubles_up_to_five_minutes():
    assert [backoff(OUTAGE, failures) for failures in (0, 1, 8, 9, 5000)] == [1, 2, 256, 300, 300]
    assert [backoff(OUTAGE, failures, first_wait=0.5) for failures in (0, 2, 5000)] == [0.5, 2, 300]


def test_the_providers_retry_after_comes_first_up_to_an_hour():
    assert backoff(Unavailable("429", retry_after=7), 9) == 7
    assert backoff(Unavailable("429", retry_after=10**6), 0) == 3600
