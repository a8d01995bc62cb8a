"""Segmentation, folding and stemming of text. Records and queries both go through it."""

import threading
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import regex
import Stemmer
from anyascii import anyascii

from milvus_phh.records.tags import normalize_tag

# Each Chinese or Japanese character counts as a word, since a dictionary would hide 猫 inside 猫咪.
_SINGLE = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Extended_Pictographic}"
_UNSPACED = r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Khmer and Myanmar
_WORD = regex.compile(
    rf"[{_SINGLE}]|\p{{Regional_Indicator}}{{2}}|(?P<unspaced>[{_UNSPACED}]+)"
    rf"|[[\p{{L}}\p{{N}}]--[{_SINGLE}{_UNSPACED}]][[\p{{L}}\p{{N}}\p{{M}}]--[{_SINGLE}{_UNSPACED}]]*",
    regex.V1,
)
# In other scripts, a mark is a vowel or makes another letter.
_DIACRITICS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Hebrew}\p{Arabic}\d])\p{M}+")
_LATIN_LETTERS = regex.compile(r"\p{Latin}+")
_STEMMER, _STEMMER_LOCK = Stemmer.Stemmer("english", 0), threading.Lock()


def iter_word_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each word of `text`. An emoji is a word."""
    for match in _WORD.finditer(text):
        if match["unspaced"]:
            from icu4py.breakers import WordBreaker

            segments = WordBreaker(match[0], "").segments()
            yield from ((match.start() + start, match.start() + end) for start, end in segments)
        else:
            yield match.span()


@lru_cache(maxsize=2**16)
def fold_text(text: str) -> str:
    """Return `text` without case and diacritics, and with ASCII for other Latin letters, such as ø and ł."""
    if (term := normalize_tag(text)).isascii():
        return term
    composed = unicodedata.normalize("NFC", _DIACRITICS.sub("", unicodedata.normalize("NFD", term)))
    return str(_LATIN_LETTERS.sub(lambda match: anyascii(match[0]).lower(), composed))


def normalize_text(text: str) -> str:
    """Return `text` in NFKC, except for the Thai vowel that ICU's dictionary has only composed."""
    return unicodedata.normalize("NFKC", text).replace("\u0e4d\u0e32", "\u0e33")


@lru_cache(maxsize=2**14)
def split_words(text: str) -> tuple[str, ...]:
    """Return the folded words of `text`."""
    text = normalize_text(text)
    return tuple(fold_text(text[start:end]) for start, end in iter_word_spans(text))


@lru_cache(maxsize=2**16)
def stem_word(word: str) -> str:
    """Return the English stem of a folded word. A word of another script is unchanged."""
    with _STEMMER_LOCK:
        return str(_STEMMER.stemWord(word))


@lru_cache(maxsize=2**16)
def split_stems(text: str) -> tuple[str, ...]:
    return tuple(map(stem_word, split_words(text)))
