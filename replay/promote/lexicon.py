"""Which words are people's names, and which are also ordinary words or places.

The long lists are Faker's and pyspellchecker's, and load on first use.
"""

import pkgutil
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module

from afterrun.model.naming import word_set

# The scripts of South and Southeast Asia write vowels as marks, which `\w` does not match.
MARKS = "".join(c for c in map(chr, range(0x900, 0xF00)) if unicodedata.category(c)[0] == "M")
WORD = re.compile(rf"(?:[^\W\d_]|[{MARKS}])+")
TOKEN = re.compile(rf"{WORD.pattern}|\d+")
# Chinese, Japanese and Korean put no space beside a name.
UNSPACED = r"\u3040-\u9fff\uac00-\ud7af"
PARTICLES = word_set(
    "de del della dei degli delle di da das do dos du des la le les los las el al van von der den "
    "ter bin ibn"
)
TITLES = word_set("mr mrs ms miss mx dr prof sir herr herrn frau sr sra srta mme mlle jr")
PEOPLE = word_set(
    "wife husband spouse partner son daughter mother father mom mum dad sister brother aunt uncle "
    "cousin niece nephew grandmother grandfather grandson granddaughter friend colleague neighbor "
    "neighbour landlord roommate boss customer client patient passenger traveler guest employee "
    "tenant nurse teacher tutor pupil student occupant resident borrower guarantor claimant kin "
    "cliente irma irmao esposa marido filho filha hijo hija hermano hermana schwester bruder sohn "
    "tochter soeur frere fils fille"
)
"""Nouns that show a name to be a person's, as a field's name or before it in prose."""
ORGANISATION = word_set(
    "inc llc ltd ltda gmbh ag plc corp corporation company co group holdings bank hotel airport "
    "university college school hospital clinic center centre store shop market foods labs team "
    "airlines airways international services solutions systems technologies industries museum "
    "restaurant cafe beach city county park bay harbor island lake square bridge station support"
)

_RARE = 100
"""Below this count, the dictionary holds more names than words."""
_USUAL_LOCALES = ("en_US", "en_GB", "en_IN", "es_ES", "pt_BR", "fr_FR", "it_IT", "de_CH", "ru_RU")
_STAND_IN_LOCALES = ("en_US", "en_GB")
_ALSO_WORDS = word_set(
    "i a an the hi hey hello dear thanks thank please ok okay yes id is am are was has had could "
    "would amber angel april august autumn baker basil berry bob carol chase cherry christian "
    "clay cliff cole coral crystal daisy dale dawn dean destiny don drew duke earl ebony faith "
    "fisher ford fox frank ginger grace gray grey hazel heather holly hunter iris ivy jack jade "
    "jan jasmine jay jean jeans joy june july lance lane lily mason max melody miles misty olive "
    "pat patty pearl penny pepper poppy raven ray reed rob robin rose ruby sage sandy scarlet sue "
    "sierra stone sunny violet wade willow ada alexa claude mercedes siri tesla maven jenkins "
    "cassandra hugo gemma aurora admin unknown none null anonymous guest me everyone monday "
    "tuesday wednesday thursday friday saturday sunday january february march september october "
    "november december premium pro plus mini ultra gift card gold platinum para como con sin por "
    "com sem mas una uma bom dia sol mar luz rosa mai mit und ich sie sur pour merci "
    "iban bic dob ssn cpf dni pin zip"
)
_ALSO_PLACES = word_set(
    "adelaide austin brooklyn charlotte chelsea cheyenne dallas denver devon diego eugene florence "
    "francisco geneva houston lincoln london madison milan orlando paris phoenix regina salvador "
    "savannah sofia troy valencia victoria vienna york san santa santo sao saint st los las new "
    "fort port mount dakota carolina india asia africa america"
)


@dataclass(frozen=True)
class Lexicon:
    """All words are folded, but for those of `pools`."""

    usual_first: frozenset[str]
    first: frozenset[str]
    female: frozenset[str]
    last: frozenset[str]
    words: frozenset[str]
    places: frozenset[str]
    pools: dict[tuple[str, str], list[str]]
    """Names to draw stand-ins from, by script and by `female`, `male` or `last`."""

    def is_name(self, word: str) -> bool:
        return word in self.first or word in self.last

    def is_only_a_first_name(self, word: str) -> bool:
        return word in self.first and word not in self.words and word not in self.places

    def is_only_a_word(self, word: str) -> bool:
        """As `sofa` is. `Baker` is also a name, and `Zorbek` is in no list."""
        if self.is_name(word) or len(word) < 2:
            return False
        counts = (_dictionary().get(one, 0) for one in (word, word.removesuffix("s")))
        return word in self.words or max(counts) >= _RARE

    def pool_for(self, word: str) -> list[str]:
        is_first = word in self.usual_first or (word in self.first and word not in self.last)
        role = ("female" if word in self.female else "male") if is_first else "last"
        return self.pools.get((script_of(word), role), [])


@cache
def lexicon() -> Lexicon:
    from faker.providers import person
    from faker.providers.address import en, en_US
    from faker.providers.geo import Provider as Geography
    from faker.providers.lorem.en_US import Provider as English

    locales = {
        module.name: import_module(f"{person.__name__}.{module.name}").Provider
        for module in pkgutil.iter_modules(person.__path__)
    }

    def listed(names: Iterable[str], *attributes: str) -> set[str]:
        lists = (getattr(locales[name], one, ()) for name in names for one in attributes)
        return {n for one in lists if isinstance(one, Iterable) for n in one if WORD.fullmatch(n)}

    words = _folded(
        [*English.word_list, *(w for ws in English.parts_of_speech.values() for w in ws)]
    )
    words |= _ALSO_WORDS | ORGANISATION | TITLES
    places = [
        *en_US.Provider.states,
        *en.Provider.countries,
        *(c[2] for c in Geography.land_coords),
    ]
    taken = words | _folded(places) | _ALSO_PLACES
    pools: dict[tuple[str, str], list[str]] = {}
    roles = {"female": "first_names_female", "male": "first_names_male", "last": "last_names"}
    for role, attribute in roles.items():
        latin = {name for name in listed(_STAND_IN_LOCALES, attribute) if name.isascii()}
        others = {name for name in listed(locales, attribute) if name[0] > "\u036f"}
        for name in sorted({name.lower() for name in latin | others} - taken):
            if name.isascii() or script_of(name) != "LATIN":
                pools.setdefault((script_of(name), role), []).append(name)
    return Lexicon(
        _folded(listed(_USUAL_LOCALES, "first_names")),
        _folded(listed(locales, "first_names", "first_romanized_names")),
        _folded(listed(locales, roles["female"]) - listed(_USUAL_LOCALES, roles["male"])),
        _folded(listed(locales, "last_names", "last_romanized_names")),
        words,
        _folded(places) | _ALSO_PLACES,
        pools,
    )


@cache
def _dictionary() -> dict[str, int]:
    from spellchecker import SpellChecker

    return SpellChecker().word_frequency.dictionary


def folded(text: str) -> str:
    """In lower case and without accents. Each character stays at its place."""
    return text.lower() if text.isascii() else "".join(map(_base, text))


def script_of(word: str) -> str:
    return unicodedata.name(word[0], "LATIN").split()[0]


def is_unspaced(text: str) -> bool:
    return re.match(f"[{UNSPACED}]", text) is not None


def _folded(words: Iterable[str]) -> frozenset[str]:
    return frozenset(map(folded, words))


@lru_cache(maxsize=16384)
def _base(char: str) -> str:
    first = unicodedata.normalize("NFD", char)[0]
    return (first if first.isascii() else char).lower()[0]
