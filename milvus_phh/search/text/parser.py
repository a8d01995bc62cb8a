"""From a query's text to conditions on the records, and the words that remain to rank them."""

import re
from dataclasses import dataclass, field

from milvus_phh.records.conditions import And, Condition, Contains, Not, Or
from milvus_phh.records.tokens import DATE_PREFIX, FILE_EXTENSION, FILE_PREFIX, get_file_name
from milvus_phh.records.words import split_words
from milvus_phh.search.hits import ParsedText
from milvus_phh.search.lexical import MAX_WORDS
from milvus_phh.search.text import clauses, exclusions, values
from milvus_phh.search.text.clauses import Clause
from milvus_phh.search.text.dates import ALL_YEARS, DatePhrase, find_date_phrases
from milvus_phh.search.text.lookup import Lookup
from milvus_phh.search.text.sentence import Sentence, Span

MAX_CLAUSES = 12
_YEAR_TOKENS = tuple(DATE_PREFIX + year for year in ALL_YEARS)
_FILE_NAME_PATTERNS = (re.compile(r".*\w"), re.compile(r"\w(?:[^\s,;]*\w)?"))
"""The whole text, and each of its parts between spaces."""


@dataclass(frozen=True)
class Interpretation:
    """How to answer a text.

    Attributes:
        parsed: What the reply reports. Its `text` ranks the records.
        conditions: What every hit passes.
        excluded_subjects: What a model moves the query away from.
        literal_condition: The records that contain a negated phrase as it was typed.
        is_ambiguous: The text is only a value or file name, but may also describe photos.
    """

    parsed: ParsedText
    conditions: list[Condition] = field(default_factory=list)
    excluded_subjects: list[str] = field(default_factory=list)
    literal_condition: Condition | None = None
    is_ambiguous: bool = False


def parse_text(text: str, lookup: Lookup, *, is_lenient: bool = False) -> Interpretation:
    """Interpret `text`. With `is_lenient`, an ordinary word needs no capital to be a place."""
    sentence = Sentence(text)
    if not (all_clauses := _ClauseFinder(sentence, lookup, is_lenient).find_clauses()):
        return Interpretation(ParsedText(text, []))
    groups, subject = clauses.group_alternatives(sentence, all_clauses), sentence.get_subject()
    excluded_subjects = [clause.value for clause in all_clauses if clause.kind == "subject"]
    literal_condition = None
    if excluded_subjects and (literal_records := exclusions.find_literal_records(sentence, lookup)):
        value_conditions = (group.build_condition() for group in groups if group.clauses[0].kind != "subject")
        literal_condition = And((literal_records, *value_conditions))
    return Interpretation(
        ParsedText(subject, clauses.describe_parts(sentence, groups)),
        [group.build_condition() for group in groups],
        excluded_subjects,
        literal_condition,
        is_ambiguous=len(all_clauses) == 1 and all_clauses[0].is_ambiguous and not (subject or groups[0].is_negated),
    )


class _ClauseFinder:
    def __init__(self, sentence: Sentence, lookup: Lookup, is_lenient: bool) -> None:
        self._sentence, self._lookup, self._is_lenient, self._clauses = sentence, lookup, is_lenient, list[Clause]()

    def find_clauses(self) -> list[Clause]:
        """Return them in the order of the text. The least ambiguous forms are taken first."""
        dates = find_date_phrases(self._sentence.text)[:MAX_CLAUSES]
        self._take_file_names(has_extension=True)
        self._take_dates([date for date in dates if not date.is_year])
        self._take_values()
        self._take_dates([date for date in dates if date.is_year])
        self._take_file_names(has_extension=False)
        self._take_exclusions()
        return sorted(self._clauses, key=lambda clause: clause.span)

    def _take_file_names(self, *, has_extension: bool) -> None:
        """Without an extension, a name needs a digit; and also a letter, unless it is the whole text."""
        text, token_by_span = self._sentence.text, dict[Span, str]()
        for match in [match for pattern in _FILE_NAME_PATTERNS for match in pattern.finditer(text)][:MAX_WORDS]:
            name, span = match[0], Span(*match.span())
            is_plausible = re.search(r"\d", name) and (name == text or not name.isdigit())
            if (FILE_EXTENSION.search(name) if has_extension else is_plausible) and self._can_take(span):
                token_by_span[span] = FILE_PREFIX + "".join(split_words(get_file_name(name)))
        existing_tokens = self._lookup.count_items("words", token_by_span.values())
        for span, token in token_by_span.items():
            if token in existing_tokens and self._can_take(span):
                condition = Contains("words", (token,))
                self._take(Clause(span, "file", None, text[slice(*span)], condition, is_ambiguous=not has_extension))

    def _take_dates(self, dates: list[DatePhrase]) -> None:
        """A date that no record has counts too, if it is clearly one and the records have dates."""
        for date in (date for date in dates if self._can_take(date.span)):
            is_clear = not date.is_year or self._sentence.follows_link_word(date.span.start)
            if not self._lookup.has_any_token(_YEAR_TOKENS if is_clear else [DATE_PREFIX + date.label]):
                continue
            token_groups = (tuple(DATE_PREFIX + item for item in group) for group in date.groups)
            condition: Condition = And(tuple(Contains("words", tokens) for tokens in token_groups))
            if date.is_year:  # a record without a date may be tagged with the year
                is_tagged = And((Not(Contains("words", _YEAR_TOKENS)), Contains("terms", (date.label,))))
                condition = Or((condition, is_tagged))
            self._take(Clause(date.span, "date", None, date.label, condition, is_bound=date.is_bound))

    def _take_values(self) -> None:
        sentence, phrases = self._sentence, values.find_value_phrases(self._sentence, self._lookup)
        for phrase in phrases * 2:  # in "Nice, France", taking the country leaves the town on its own
            if self._can_take(phrase.span) and values.is_meant_as_value(sentence, phrase, is_lenient=self._is_lenient):
                value = phrase.value if phrase.is_whole_value else sentence.text[slice(*phrase.span)]
                is_ambiguous = values.may_be_description(sentence, phrase)
                self._take(Clause(phrase.span, "metadata", phrase.name, value, phrase.build_condition(), is_ambiguous))

    def _take_exclusions(self) -> None:
        for span, subject in list(exclusions.iter_excluded_subjects(self._sentence)):
            if self._can_take(span):
                self._take(Clause(span, "subject", None, subject, exclusions.build_condition(subject, self._lookup)))

    def _can_take(self, span: Span) -> bool:
        return len(self._clauses) < MAX_CLAUSES and self._sentence.is_free(*span)

    def _take(self, clause: Clause) -> None:
        """Take its words, with the prepositions and any negation before them."""
        start = self._sentence.extend_start(clause.span.start)
        negation_start = exclusions.find_negation_start(self._sentence, start)
        is_negated, start = negation_start is not None, start if negation_start is None else negation_start
        self._sentence.taken_spans.append(Span(start, clause.span.end))
        self._clauses.append(clause._replace(lead_start=start, is_negated=is_negated or clause.kind == "subject"))
