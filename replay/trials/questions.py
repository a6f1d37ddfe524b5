"""What an agent's reply asks of the user, and whether two replies ask the same.

Question marks and shared words are evidence in any language. The word lists only let more
rewordings count as the same, so a language that they lack gives more doubt and never less.
"""

import re
import unicodedata

from afterrun.model.naming import word_set

_SENTENCE_END = re.compile(r"(?<=[.!?;؟])[\"')*]*+\s++|(?<=[。\uff01\uff1f।])|\n")
_QUESTION = re.compile(r"\?(?![\w=&])|[\uff1f؟¿՞፧]|[\u03b1-ωά-ώ];|か。?$|[까요]\?")
_REQUEST = re.compile(
    r"\b(?:please|kindly|i need|i'll need|i will need|let me know|tell me|send me|give me"
    r"|por favor|preciso d[eoa]|necesito|bitte|benotige|veuillez|besoin d|per favore|пожалуиста)\b"
    r"|^(?:provide|enter|confirm|reply|type|informe|confirme|digite|indique|indica|confirma)\b"
    r"|くたさい|请|請"
)
# Such a question ends a reply without holding anything up.
_CLOSING = re.compile(
    r"(?:any|some)thing else|(?:any|other|more|further) (?:\w+ )?(?:questions|help|assistance)"
    r"|algo mais|mais alg|algo mas|otra cosa|sonst noch|noch etwas|autre chose|qualcos.altro"
    r"|что-\w+ еще|еще что|他に|ほかに|其他|别的"
)
_FUNCTION_WORDS = word_set(
    "a an the to of for in on at by with from and or but so as is are was be been it its this that "
    "these those i me my we us you your yours do does did can could would will shall should may "
    "have has not what which s ll d t m if about just first now before here there also then "
    "o os um uma de da dos das no na para por com e ou que qual quais seu sua eu voce pode poderia "
    "nao esta el la los las un una del en con y cual su tu usted puede puedes podria es "
    "der die den dem ein eine ich sie ihr ihre ihren mir ist wie welche konnen konnten und fur zu "
    "um es sich le les une des du je vous votre est quel quelle pouvez pourriez moi et pour il "
    "lo di mi suo tuo puo puoi qual"
)
_ASKING = word_set(
    "please kindly sure thanks thank hello hi sorry help need know let tell give send share "
    "provide enter say use like want wish mean id number reference exactly "
    "favor preciso informe informar diga dizer passar numero quer deseja gostaria necesito indique "
    "indicar decir decirme dar darme desea quiere bitte lautet nennen sagen geben nummer mochten "
    "benotige veuillez indiquer donner plait voulez souhaitez favore"
)
_AGREEING = word_set(
    "confirm confirmation proceed continue go ahead ok okay correct right yes agree "
    "confirma confirmar confirme confirmas posso prosseguir continuar certo sim puedo procedo "
    "proceder correcto si bestatigen fortfahren soll richtig ja nein confirmez confirmer continuer "
    "oui conferma confermi procedere"
)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_STEM = 5
_LONGEST = 20_000


def asked_in(reply: str) -> str:
    """Return the sentences that wait for the user, with the lists that they announce."""
    asked, is_listing = [], False
    for sentence in filter(str.strip, _SENTENCE_END.split(reply[-_LONGEST:])):
        plain = _plain(sentence)
        is_item = is_listing and bool(re.match(r"[-*•\d]", plain))
        waits = (_QUESTION.search(sentence) or _REQUEST.search(plain)) and not _CLOSING.search(
            plain
        )
        if waits or is_item:
            asked.append(sentence)
        is_listing = is_item or (bool(waits) and plain.endswith(":"))
    return "\n".join(asked)


def may_ask_unseen(reply: str) -> bool:
    """Return whether a reply is in a language whose requests only a question mark would show."""
    found = _words(reply)
    has_script = bool(re.search(f"[{_UNSPACED}]", reply))
    is_read = sum(len(word) > 1 and word in _FUNCTION_WORDS for word in found) * 8 >= len(found)
    return (has_script or len(found) > 2) and not is_read


def asks_nothing_new(question: str, earlier: str, answer: str = "") -> bool:
    """Return whether a question asks only what an earlier reply did, or what `answer` speaks of."""
    asked = asked_in(earlier) or earlier
    mine, theirs = subjects_of(question), subjects_of(asked)
    if not mine <= subjects_of(earlier) | subjects_of(answer):
        return False
    if _seeks_consent(question) != _seeks_consent(asked) and not (mine and mine == theirs):
        return bool(mine) and (not theirs or mine <= subjects_of(answer))
    return bool(mine & (theirs | subjects_of(answer))) or not theirs or _seeks_consent(question)


def subjects_of(text: str) -> set[str]:
    """Return the stems of the words that say what a text is about."""
    stems = set()
    for word in _words(text):
        if re.match(f"[{_UNSPACED}]", word):
            # Hiragana is mostly grammar. The rest has no spaces, so its pairs stand for words.
            runs = re.findall("[^\u3040-\u309f]+", word)
            stems |= {run[at : at + 2] for run in runs for at in range(max(1, len(run) - 1))}
        elif word not in _FUNCTION_WORDS and word not in _ASKING and word not in _AGREEING:
            stems.add(word if re.search(r"\d", word) else word.removesuffix("s")[:_STEM])
    return stems


def _seeks_consent(question: str) -> bool:
    return not _AGREEING.isdisjoint(_words(question))


def _words(text: str) -> list[str]:
    return re.findall(rf"[{_UNSPACED}]+|[^\W_{_UNSPACED}]+", _plain(text[-_LONGEST:]))


def _plain(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold().replace("\u2019", "'"))
    return "".join(one for one in letters if not unicodedata.combining(one)).strip()
