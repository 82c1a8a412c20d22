"""Extracting scene graph tuples from a dependency tree.

The tuples follow the official parser's conventions: an object is a head noun, the other words of a compound are
attributes, a relation includes its preposition ("sit on"), an intransitive verb is an attribute, and a possessive
is the relation "have".
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

_MODIFIER_LABELS = ("amod", "compound", "nmod", "nummod")
_PREPOSITION_LABELS = ("prep", "agent", "dative")
_NOUN_LABELS = ("nsubj", "nsubjpass", "dobj", "pobj")
_FUNCTION_WORD_LABELS = ("aux", "auxpass", "prep")
_PRONOUNS = {"other", "one", "more"}
_QUANTITY_NOUNS = {"lot", "bunch", "couple", "pair", "number", "plenty", "dozen"}
_COMPOUND_PREPOSITIONS = {("in", "front"), ("on", "top")}
_RELATIVE_PRONOUNS = {"who", "that", "which"}


def _get_lemma(token: "Token") -> str:
    return token.lemma_.lower()


def _get_children(token: "Token", *labels: str) -> list["Token"]:
    return [child for child in token.children if child.dep_ in labels]


def _iterate_conjuncts(token: "Token") -> Iterator["Token"]:
    yield token
    for child in _get_children(token, "conj"):
        yield from _iterate_conjuncts(child)


def _get_of_complements(token: "Token") -> list["Token"]:
    prepositions = [child for child in _get_children(token, "prep") if child.lower_ == "of"]
    return [noun for preposition in prepositions for noun in _get_children(preposition, "pobj")]


def _is_quantity(token: "Token") -> bool:
    """Returns whether `token` only quantifies an object, as in "a lot of birds" or "two of the dogs"."""
    return (_get_lemma(token) in _QUANTITY_NOUNS or token.pos_ in ("NUM", "PRON", "DET")) and bool(
        _get_of_complements(token)
    )


def _is_in_compound_preposition(token: "Token") -> bool:
    return (token.head.lower_, token.lower_) in _COMPOUND_PREPOSITIONS and bool(_get_of_complements(token))


def _is_modifier(token: "Token") -> bool:
    if token.dep_ == "conj" or (token.dep_ == "npadvmod" and token.i < token.head.i):
        return _is_modifier(token.head)
    return token.dep_ in _MODIFIER_LABELS


def _is_object(token: "Token") -> bool:
    # The tagger often mislabels a rare noun that still gets a nominal dependency label from the parser. It also
    # labels a sentence-initial "Man" as an interjection.
    is_noun = token.pos_ in ("NOUN", "PROPN", "INTJ") or (token.pos_ in ("ADJ", "VERB") and token.dep_ in _NOUN_LABELS)
    return (
        is_noun
        and _get_lemma(token) not in _PRONOUNS
        and not (_is_modifier(token) or _is_quantity(token) or _is_in_compound_preposition(token))
    )


def _find_objects(token: "Token") -> Iterator["Token"]:
    """Yields the objects that the phrase headed by `token` refers to."""
    for conjunct in _iterate_conjuncts(token):
        if _is_object(conjunct):
            yield conjunct
        elif _is_quantity(conjunct):
            for noun in _get_of_complements(conjunct):
                yield from _find_objects(noun)


def _find_subjects(predicate: "Token") -> list["Token"]:
    """Returns the subjects of `predicate`. Without an explicit subject, it inherits those of its head."""
    if _is_object(predicate):
        return [predicate]
    if _is_quantity(predicate):
        return list(_find_objects(predicate))
    explicit_subjects = _get_children(predicate, "attr") if _get_children(predicate, "expl") else []
    explicit_subjects += _get_children(predicate, "nsubj", "nsubjpass")
    if explicit_subjects and explicit_subjects[0].lower_ not in _RELATIVE_PRONOUNS:
        return [noun for subject in explicit_subjects for noun in _find_objects(subject)]
    return [] if predicate.dep_ == "ROOT" else _find_subjects(predicate.head)


def _find_prepositional_objects(head: "Token") -> Iterator[tuple[str, "Token"]]:
    """Yields each preposition that depends on `head`, with its object."""
    for child in _get_children(head, *_PREPOSITION_LABELS, "advmod"):
        for word in _iterate_conjuncts(child):
            # "next to" and "out of" are compound prepositions, but "back to" and "high in" are not.
            for preposition, noun in _find_prepositional_objects(word):
                is_compound = preposition == "of" or (preposition == "to" and word.lower_ in ("next", "close"))
                yield (f"{word.lower_} {preposition}" if is_compound else preposition), noun
            for target in _get_children(word, "pobj"):
                if _is_in_compound_preposition(target):
                    phrase = f"{word.lower_} {target.lower_} of"
                    for complement in _get_of_complements(target):
                        yield from ((phrase, noun) for noun in _find_objects(complement))
                else:
                    yield from ((word.lower_, noun) for noun in _find_objects(target))


def _find_attributes(noun: "Token") -> Iterator["Token"]:
    for child in _get_children(noun, *_MODIFIER_LABELS):
        for modifier in _iterate_conjuncts(child):
            yield modifier
            yield from _find_attributes(modifier)


def _resolve_possessors(possessor: "Token") -> Iterator["Token"]:
    if possessor.tag_ != "PRP$":
        yield from _find_objects(possessor)
    elif possessor.lower_ in ("his", "her", "its", "their"):
        # In a caption, a possessive pronoun almost always refers to the first object.
        yield from [token for token in possessor.doc[: possessor.i] if _is_object(token)][:1]


def _extract_noun_tuples(noun: "Token") -> Iterator[tuple[str, ...]]:
    name = _get_lemma(noun)
    yield (name,)
    for attribute in _find_attributes(noun):
        # Lemmas of participles such as "bricked" are unreliable, and WordNet links them to the verb anyway.
        yield name, attribute.lower_ if attribute.pos_ == "VERB" else _get_lemma(attribute)
        for preposition, target in _find_prepositional_objects(attribute):
            yield name, preposition, _get_lemma(target)
    for preposition, target in _find_prepositional_objects(noun):
        yield name, preposition, _get_lemma(target)
    for possessor in _get_children(noun, "poss"):
        yield from ((_get_lemma(owner), "have", name) for owner in _resolve_possessors(possessor))


def _extract_predicates(verb: "Token") -> Iterator[tuple[str, ...]]:
    """Yields the (attribute,) and (relation, object) tuples that `verb` asserts about its subject."""
    action = " ".join(map(_get_lemma, [verb, *_get_children(verb, "prt")]))
    is_copula = _get_lemma(verb) == "be"
    relations = [(action, _get_lemma(noun)) for child in _get_children(verb, "dobj") for noun in _find_objects(child)]
    for preposition, noun in _find_prepositional_objects(verb):
        relations.append((preposition if is_copula else f"{action} {preposition}", _get_lemma(noun)))
    yield from relations
    if not relations and not is_copula:
        yield (_get_lemma(verb),)
    for complement in [] if _get_children(verb, "expl") else _get_children(verb, "acomp", "attr"):
        yield from ((_get_lemma(word),) for word in _iterate_conjuncts(complement) if word.pos_ != "VERB")
        yield from ((relation, _get_lemma(noun)) for relation, noun in _find_prepositional_objects(complement))


def extract_tuples(doc: "Doc") -> list[tuple[str, ...]]:
    """Returns the distinct tuples of a parsed caption."""
    tuples: list[tuple[str, ...]] = []
    for token in doc:
        if _is_object(token):
            tuples += _extract_noun_tuples(token)
        elif token.pos_ in ("VERB", "AUX") and not _is_modifier(token) and token.dep_ not in _FUNCTION_WORD_LABELS:
            for subject in _find_subjects(token):
                tuples += [(_get_lemma(subject), *predicate) for predicate in _extract_predicates(token)]
    return list(dict.fromkeys(tuples))
