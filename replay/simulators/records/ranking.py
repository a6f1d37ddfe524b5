"""Orders passages by the words that they share with a query."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

_STEM = 5
# Shorter words are mostly the ones that every sentence has.
_TELLING = 4


def best_first(query: str, passages: Mapping[str, str]) -> list[str]:
    """The keys of those that share a telling word with it. Rare words count for more."""
    wanted, stems = _stems(query), {key: _stems(text) for key, text in passages.items()}
    spread = Counter(stem for found in stems.values() for stem in found & wanted)
    telling = {stem for stem in wanted if len(stem) >= _TELLING} or wanted
    scores = {
        key: sum(math.log(1 + len(stems) / spread[stem]) * len(stem) for stem in found & wanted)
        for key, found in stems.items()
        if found & telling
    }
    return sorted(scores, key=lambda key: -round(scores[key], 9))


def _stems(text: str) -> set[str]:
    bare = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    # Scripts with no spaces go by pairs of characters, doubled to count as telling.
    pairs = {pair * 2 for pair in re.findall(r"(?=([\u3040-\u9fff]{2}))", bare)}
    return pairs | {word[:_STEM].removesuffix("s") for word in re.findall(r"[^\W_]+", bare)}
