"""The clauses of a query's text, and how conjunctions and negations combine them."""

from itertools import pairwise
from typing import Literal, NamedTuple

from milvus_phh.records.conditions import Condition, Not, Or
from milvus_phh.records.words import split_words
from milvus_phh.search.hits import QueryPart
from milvus_phh.search.text.sentence import Sentence, Span


class Clause(NamedTuple):
    """A phrase that selects records.

    Attributes:
        span: Its own words.
        kind: With `name` and `value`, as in QueryPart.
        condition: It holds for the records that match, whether or not the clause is negated.
        is_ambiguous: It may also describe photos.
        is_bound: It is one end of a range, and so no alternative to another date.
        lead_start: Where the prepositions, conjunction and negation before `span` start.
        is_negated: It has a negation of its own.
    """

    span: Span
    kind: Literal["metadata", "date", "file", "subject"]
    name: str | None
    value: str
    condition: Condition
    is_ambiguous: bool = False
    is_bound: bool = False
    lead_start: int = 0
    is_negated: bool = False


class ClauseGroup(NamedTuple):
    """A record must match one of its clauses; or none, if the first is negated."""

    clauses: list[Clause]

    @property
    def is_negated(self) -> bool:
        return self.clauses[0].is_negated

    def build_condition(self) -> Condition:
        conditions = tuple(clause.condition for clause in self.clauses)
        condition = conditions[0] if len(conditions) == 1 else Or(conditions)
        return Not(condition) if self.is_negated else condition


def group_alternatives(sentence: Sentence, clauses: list[Clause]) -> list[ClauseGroup]:
    """Group adjacent clauses that "or" joins, or that are of one kind, as in "Rome, Paris and Oslo"."""
    groups = [ClauseGroup(clauses[:1])]
    for previous, clause in pairwise(clauses):
        is_adjacent = not split_words(sentence.text[previous.span.end : clause.lead_start])
        lead_words = set(split_words(sentence.text[clause.lead_start : clause.span.start]))
        is_same_kind = (previous.kind, previous.name) == (clause.kind, clause.name)
        is_alternative = lead_words & {"or", "nor"} or (is_same_kind and not (previous.is_bound or clause.is_bound))
        if is_adjacent and is_alternative and (groups[-1].is_negated or not clause.is_negated):
            groups[-1].clauses.append(clause)
        else:
            groups.append(ClauseGroup([clause]))
    return groups


def describe_parts(sentence: Sentence, groups: list[ClauseGroup]) -> list[QueryPart]:
    parts = []
    for group in groups:
        for index, clause in enumerate(group.clauses):
            span = Span(clause.lead_start, clause.span.end)
            if index == 0 and len(group.clauses) > 1:  # the words before it also belong to the next clause
                span = Span(clause.span.start, group.clauses[1].span.start)
            parts.append(
                QueryPart(clause.kind, clause.name, clause.value, group.is_negated, sentence.get_text_without(span))
            )
    return parts
