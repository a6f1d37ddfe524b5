"""Reads the text of a reply: what is visible in it, the JSON that it holds, and its language."""

import json
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import compress, islice

from afterrun.model.naming import word_set
from afterrun.model.values import Json, parse_json

_THOUGHT_ENDS = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]", re.IGNORECASE)
_THOUGHT_STARTS = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]", re.IGNORECASE)
_OBJECT_STARTS = re.compile(r'\{\s*"')
_MOST_OBJECTS = 100
# These show as nothing, though Unicode counts them as neither spaces nor formatting.
_BLANKS = "\0\u3164\u2800\ufe0f"
_decode_start = json.JSONDecoder(strict=False).raw_decode

ENGLISH = word_set(
    """a about above account action actually add additional address after again agent ago ahead all
    already also always am amount an and another answer any anyone anything anytime app appointment
    appreciate are around arrive as ask assist assistance assistant at available away back bad bag
    balance be because been before being below best better between big bill black blue body book
    booking both business but button buy by bye calendar call can cancel cancellation cannot card
    care case cause certainly change charge check cheers choose city class clear click close cloudy
    code cold color come company complete confirm confirmation contact contain content correct cost
    could count country course credit current customer data date day days dear delete deliver
    delivery description details did difference do does done down due during each early either else
    email empty end enjoy enter error even event ever every everything example exchange expect fee
    feel few file final find fine first fix flight follow for found free friday from full function
    further get gift give glad go going gone good goodbye got great green had hang happy has have
    having he hello help her here hey hi high him his hold home hope hot hour hours how however i if
    in information install instead into invoice is issue it item items its just keep key kind know
    language last later learn left less let letter like line link list little location long look low
    made make many may me means meeting message method might minutes moment monday money month more
    morning most much must my name need needs never new next nice night no none not note nothing now
    number of off ok okay old on once one only open option options or order orders original other
    our out over own page part passenger password path pay payment people per perfect person phone
    place plan please policy possible press price problem proceed product provide put question
    questions quite rain read ready really reason record red refund remove reply report request
    reservation restart result results return right room row run safe said same saturday say search
    seat see select send sent service set settings shall she ship shipping should show sign since
    size small so some someone something soon sorry start state status step still stock store
    subject success successful successfully such summary sunday sunny support sure system take task
    team tell text than thank thanks that the their them then there these they thing think this
    those three through thursday ticket time title to today tomorrow too total transfer translation
    travel trip try tuesday turn two type under understand unfortunately until up update us use user
    using valid value version very wait want warm was way we weather wednesday week welcome well
    went were what when where whether which while white who why will window with within without
    wonderful word work would write wrong year yes yesterday yet you your yours"""
)
_PORTUGUESE = word_set(
    """a agora ainda ajuda ajudar algo algum alguma amanha antes ao aos apenas aqui as assim ate bem
    boa bom caminho cartao certo claro cliente coisa com como compra conta da dados das data de dela
    dele depois desculpe deseja deve dia dias disponivel do dois dos duas e ela ele eles em endereco
    entao entrega era essa esse esta estao estava este estou eu existe favor fazer feito foi foram
    gostaria ha hoje hora infelizmente informar isso isto ja lhe mais mas me mesmo meu
    minha muito na nada nao nas no noite nome nos nossa nosso nova novo numero o obrigada obrigado
    oi ola onde os ou outra outro pagamento pagina para pedido pedidos pela pelo pode podemos pois
    por porque possivel posso prazo precisa preciso produto pronto qual qualquer quando que quer
    reembolso rua sao se seja sem ser sera seu seus sim sinto so sobre sua suas sucesso tambem tarde
    tem tenho todo todos tudo um uma vai valor voce vou"""
)
_SPANISH = word_set(
    """a adios ahora al algo algun alguna antes aqui asi aun ayuda ayudar ayudarle ayudarte bien
    buenas buenos camino claro cliente como compra con correo cual cuando cuenta datos de debe deben
    del desde desea despues dia dias direccion disponible donde dos el ella ellos en entonces
    entrega envio era es esa ese eso esta estan este esto estoy existe exito favor fecha fue fueron
    gracias ha hacer han hasta hay he hecho hemos hola hora hoy la
    lamentablemente las le les listo lo los manana mas me mi mis mismo mucho muy nada necesita
    necesito ni no nombre nos nuestra nuestro nueva nuevo numero o otra otro pagina pago para pedido
    pedidos pero podemos por porque posible producto puede puedes puedo que quiere quieres reembolso
    se sea ser sera si sido siento sin sobre solo son su sus tambien tarjeta te tengo tiene todo
    todos tu tus un una usted va valor voy y ya"""
)
_IBERIAN = re.compile(
    r"\w+(?:ad[oa]s?|cao|coes|cion|ciones|amento|amiento)|reservas?|ass?i?ento|consegui|pude|fiz"
    r"|hice|baj[ao]|v[ou]e?l?o|viage?[jm]e?|fa[ct]t?ura|senha|contrasena|dinh?ei?ro|cambio|troca"
    r"|(?:cancel|anul|reserv|a[ct]t?ualiz|alter|cambi|envi|efetu|encontr|verific|ajud|ayud|tent)"
    r"(?:ar|ei|e|o|ou|amos)"
)
_ONLY_ENGLISH = word_set(
    "the and with into from your you that this which they their there would should been what"
)
_READABLE = (ENGLISH, _PORTUGUESE, _SPANISH)
# Common words of closely related languages, which share many short words with these three.
_NEIGHBOURS = word_set(
    """der das den dem und ist ich sie ihr ihre ihren wir wurde wurden habe haben nicht ein eine mit
    fur auf zu bitte le les des du est et je j vous votre vos nous avec pour pas une ete sur au ai
    il che non per sono ho tuo tua stato stata della gli het een ik uw niet van voor zijn heb och
    att jag har ar og jeg er ikke din si este fost fi pentru els amb teva seva pot aquest aquesta
    unha xa"""
).difference(*_READABLE)
_WORD = re.compile(r"(?<![\w@/#.-])[^\W\d_]{1,40}(?![\w@/]|[.-]\w*\d|\.\w)")
_CONTRACTION = re.compile(r"(?:n(?<=\w.)['\u2019]t|['\u2019](?<=\w.)(?:s|ve|ll|re|d|m))\b")
_LETTER = re.compile(r"[^\W\d_]")
_OWN_LETTERS = "a-záàâãçéêíñóôõúüªº"
_OTHER_LETTER = re.compile(rf"[^\W\d_{_OWN_LETTERS}]")
_WORD_WITH_OTHER_LETTER = re.compile(rf"\b[a-z][\d_{_OWN_LETTERS}]*+\w")
_ENGLISH_ENDING = re.compile(r"[a-z]{3,}(?:ed|ly|ness|ful)")
_LONGEST_TEXT = 2000


def visible(text: str) -> str:
    """Remove invisible characters, such as a zero-width space, and make all spaces plain ones."""
    if not text.isascii():
        plain = {"Cf": "", "Zs": " "}
        text = "".join(plain.get(unicodedata.category(one), one) for one in text)
    return text.strip()


def is_blank(text: str) -> bool:
    """Return whether a reader would see nothing of the text."""
    return not visible(text).strip(_BLANKS)


def after_thinking(text: str) -> str:
    """Remove the reasoning that opens a model's reply.

    The opening tag may be absent, since a chat template may have written it.
    """
    if text.startswith(("{", "```")):
        return text
    answer = _THOUGHT_ENDS.split(text)[-1].strip()
    return "" if _THOUGHT_STARTS.match(answer) else answer


def objects_in(text: str) -> Iterator[dict[str, Json]]:
    """Yield the complete, outermost JSON objects in a text, among prose, tags or fences."""
    end = 0
    for start in islice((found.start() for found in _OBJECT_STARTS.finditer(text)), _MOST_OBJECTS):
        if start >= end:
            try:
                _, end = _decode_start(text, start)
                yield parse_json(text[start:end])
            except (ValueError, RecursionError):
                continue


# Languages


def without_accents(text: str) -> str:
    """Remove the accents of Latin letters.

    In other scripts a mark can make a different letter, so it stays.
    """
    if text.isascii():
        return text
    plain = re.sub(r"(?<=[a-zA-Z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", text))
    return unicodedata.normalize("NFC", plain)


def is_readable(text: str) -> bool:
    """Return whether a text is in a language that Afterrun reads: English, Portuguese or Spanish.

    Enough of its words must be common in one of them. This needs no list of all other languages,
    and works on a sentence of three words. A text with no words, such as an id or an amount, is
    readable.
    """
    text = _CONTRACTION.sub("", text[:_LONGEST_TEXT])
    if _has_other_letters(text):
        return False
    if len(_ONLY_ENGLISH.intersection(text.split())) > 1:
        return True
    found = _WORD.findall(without_accents(text))
    # A capital inside a sentence starts a name, which is in no language.
    words = [
        word.lower()
        for at, word in enumerate(found)
        if at == 0 or word.islower() or word.lower() in ENGLISH or word.lower() in _NEIGHBOURS
    ]
    if not words:
        return True
    by_language = zip(*map(_languages_of, words), strict=True)
    known = max(([*compress(words, is_in_it)] for is_in_it in by_language), key=len)
    foreign = sum(map(_NEIGHBOURS.__contains__, words))
    foreign += len(_WORD_WITH_OTHER_LETTER.findall(text))
    # Many languages have "a", "no" or "se", so the shortest words weigh less.
    if max(map(len, known), default=0) <= 2 and len(known) < 0.7 * len(words):
        return False
    weight = sum(1 if len(word) > 2 else 0.6 for word in known) - 2 * foreign
    weight += sum(word in _ONLY_ENGLISH for word in words)
    return len(known) == len(words) or weight > 0.35 * len(words)


def is_surely_readable(sentence: str) -> bool:
    """Check a short sentence further: its last word must be readable too.

    A few common words prove little, as "Ticket is gesloten" shows.
    """
    words = _WORD.findall(sentence[:_LONGEST_TEXT])
    if not 1 < len(words) <= 5 or not words[-1].islower():
        return True
    return is_readable(words[-1])


def is_foreign(sentence: str) -> bool:
    """Return whether a sentence shows signs of another language.

    A mere lack of common words is not enough.
    """
    if _has_other_letters(sentence):
        return True
    words = re.findall(r"\w+", without_accents(sentence.lower()))
    return len(_NEIGHBOURS.intersection(words)) > 1 and not is_readable(sentence)


def _has_other_letters(text: str) -> bool:
    """Return whether a text has more foreign letters than a name in it would explain."""
    others = 0 if text.isascii() else len(_OTHER_LETTER.findall(text.lower()))
    return others > 1 and others > len(_LETTER.findall(text)) / 6


@lru_cache(maxsize=8192)
def _languages_of(word: str) -> tuple[bool, bool, bool]:
    """Return whether a word may be English, Portuguese and Spanish."""
    is_iberian = bool(_IBERIAN.fullmatch(word))
    is_english = word in ENGLISH or _is_english_form(word)
    return is_english, is_iberian or word in _PORTUGUESE, is_iberian or word in _SPANISH


def _is_english_form(word: str) -> bool:
    stem = word.removesuffix("ing") if word.endswith("ing") else word.removesuffix("s")
    return (len(stem) > 3 and stem in ENGLISH) or bool(_ENGLISH_ENDING.fullmatch(word))
