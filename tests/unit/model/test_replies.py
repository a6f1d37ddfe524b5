"""Which replies are in a language that Afterrun reads."""

from afterrun.model.replies import is_readable


def test_a_word_weighs_the_same_whether_or_not_its_text_is_ascii():
    for text in ("iPhone and.", "iPhone que?", "orderId was cancelled", "It was cancelled."):
        assert is_readable(text) == is_readable(f"{text} €")
