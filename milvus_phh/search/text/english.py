"""The English words that the parser knows."""

from functools import cache
from itertools import chain

from milvus_phh.records.words import stem_word

ARTICLES = frozenset({"a", "an", "the", "any", "my", "our"})
PLACE_PREPOSITIONS = frozenset({"in", "at", "from", "near"})
PREPOSITIONS = PLACE_PREPOSITIONS | ({"on", "around", "during", "by", "with", "of"})
CONJUNCTIONS = frozenset({"and", "or", "nor", "but"})
NEGATIONS = frozenset({"no", "not", "without", "except", "excluding"})
PHOTO_WORDS = frozenset(
    {"photo", "photos", "picture", "pictures", "pics", "image", "images", "show", "find", "me", "all", "please"}
)
LINK_WORDS = ARTICLES | PREPOSITIONS | CONJUNCTIONS | {"taken", "album"}
"""Directly before a date or value, these belong to it."""
FILLER_WORDS = LINK_WORDS | PHOTO_WORDS
"""A text of only these has no subject."""
STOP_WORDS = (FILLER_WORDS - PHOTO_WORDS) | {"is", "are", "was", "to", "for", "that", "while", "as", "into", "it"}
_OTHER_WORDS = """
    about above across after against along among before behind below beneath beside between down inside next off onto
    out outside over past through toward under up he her him his its she their them they we you your this these those
    some each both other another very best most more am be been has have had do does who which where when there here
    one two three four five six seven eight nine ten men women children feet teeth mice geese
"""
"""Ordinary words that the library's lists of nouns, verbs and adjectives lack."""


def is_common_word(word: str) -> bool:
    """Whether the folded `word` is ordinary English or a number, and so may equal a name by chance."""
    return word.isdigit() or stem_word(word) in _load_common_stems()


@cache
def _load_common_stems() -> frozenset[str]:
    """Return the stems of about 8,000 nouns, verbs and adjectives. The lists have no proper names."""
    from wonderwords import RandomWord

    words = chain(
        RandomWord(enhanced_prefixes=False).filter(), STOP_WORDS, NEGATIONS, PHOTO_WORDS, _OTHER_WORDS.split()
    )
    return frozenset(map(stem_word, words))
