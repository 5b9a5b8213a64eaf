"""Compare and split text in any script."""

import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from numbers import Number
from typing import Any

# Thai, Lao, Myanmar, Khmer, kana and Han put no spaces between words: a character is the unit.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
# The sign and point of a number are not punctuation: -1.5 is neither 1.5 nor 15.
_PIECE = re.compile(r"[^\w\s](?P<number>(?<=(?<!\w)-)(?=\.?\d)|(?<=(?<![^\W\d])\.)(?=\d))?|_")
_THOUSANDS = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_JOINING, _MEANINGFUL = ".'\u2019", "+#"
_ARTICLES = ("a", "an", "the")
_ALIAS_FIELDS = ("value", "aliases", "text")

_SENTENCE_END = re.compile(
    r"[.!?\u2026\u0964\u061f\u06d4]+[\"'\u201d\u2019)\]]*(?=\s)"
    r"|[\u3002\uff01\uff1f]+[\u300d\u300f\u201d\uff09]*|\n"
)
_ABBREVIATION = re.compile(r"(?<!\w)([^\W\d]|Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|vs)\.$")
_LIST_NUMBER = re.compile(r"\s*\d+\.")


def normalize_answer(text: str) -> str:
    """An answer without case, punctuation, spare spaces and English articles.

    An answer that holds nothing else keeps them, so that it never equals the empty answer.

    Example:
        >>> normalize_answer("The  U.S.A.!"), normalize_answer("Straße"), normalize_answer("?")
        ('usa', 'strasse', '?')
    """
    words = _words(text)
    return " ".join([word for word in words[:-1] if word not in _ARTICLES] + list(words[-1:]))


def exact_match(answer: str, references: Any) -> bool:
    """Whether an answer equals any reference, after :func:`normalize_answer`.

    Args:
        answer: The text.
        references: A string or number, a list of aliases, or a record that holds them under
            ``value``, ``aliases`` or ``text``, as TriviaQA's and SQuAD's answers do.

    Example:
        >>> exact_match("the Beatles.", ["Beatles", "Fab Four"])
        True
    """
    aliases = set(map(normalize_answer, _aliases(references)))
    # A stray blank among real aliases must not make silence a right answer.
    return normalize_answer(answer) in (aliases - {""} or aliases)


def rouge_l(first: str, second: str) -> float:
    """ROUGE-L's F1 (Lin 2004): twice the longest common subsequence of words, over all the words.

    Two empty texts are identical.

    Example:
        >>> rouge_l("the cat sat", "The cat has sat down.")
        0.75
    """
    left, right = _words(first), _words(second)
    if left == right:
        return 1.0
    # One row of the usual table, as the bits of an integer (Hyyro 2004).
    places: dict[str, int] = {}
    for place, word in enumerate(left):
        places[word] = places.get(word, 0) | 1 << place
    row = full = (1 << len(left)) - 1
    for word in right:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & full
    return 2 * (len(left) - row.bit_count()) / (len(left) + len(right))


def split_sentences(text: str) -> list[str]:
    """The sentences of a text. A line break ends one too.

    Example:
        >>> split_sentences("Dr. J. Smith paid 3.50 euros. Why?")
        ['Dr. J. Smith paid 3.50 euros.', 'Why?']
    """
    sentences, start = [], 0
    for mark in _SENTENCE_END.finditer(text):
        end = mark.end()
        abbreviated = mark[0] == "." and _ABBREVIATION.search(text, max(start, end - 6), end)
        if not abbreviated and not _LIST_NUMBER.fullmatch(text, start, end):
            sentences.append(text[start:end])
            start = end
    return [part.strip() for part in [*sentences, text[start:]] if part.strip()]


@lru_cache(maxsize=4096)
def _words(text: str) -> tuple[str, ...]:
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    bare = _PIECE.sub(_without_punctuation, _THOUSANDS.sub("", folded))
    return tuple((bare.split() if bare.isascii() else _WORD.findall(bare)) or folded.split())


def _without_punctuation(piece: re.Match[str]) -> str:
    character = piece[0]
    if piece["number"] is not None or character in _MEANINGFUL:
        return character
    if character in _JOINING:
        return ""
    # Vowel signs and emoji are not word characters to ``re``, but they are not punctuation either.
    punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return " " if punctuation else character


def _aliases(references: Any) -> Iterator[str]:
    if isinstance(references, str | Number):
        yield str(references)
    elif isinstance(references, Mapping) and references.keys() & _ALIAS_FIELDS:
        yield from _aliases([references[field] for field in _ALIAS_FIELDS if field in references])
    elif isinstance(references, Iterable) and not isinstance(references, Mapping):
        for reference in references:
            yield from _aliases(reference)
    else:
        raise TypeError(f"a reference must be text or a list of aliases, got {references!r:.60}")
