"""Merging tuples into a scene graph, and comparing two graphs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from keras_align.metrics.scene_graphs.wordnet import get_synsets

# Each item is (object,), (object, attribute) or (subject, relation, object).
GraphTuples = Sequence[Sequence[str]]


@dataclass(eq=False)
class _Concept:
    """A set of merged synonyms. An object also has attributes, and relations keyed by their target object."""

    lemmas: set[str]
    synsets: frozenset[str]
    attributes: list["_Concept"] = field(default_factory=list)
    relations: dict["_Concept", list["_Concept"]] = field(default_factory=dict)

    def compute_similarity(self, other: "_Concept") -> float:
        """Returns 1 for a shared lemma, and otherwise the Jaccard index of the synsets."""
        if not self.lemmas.isdisjoint(other.lemmas):
            return 1.0
        if self.synsets.isdisjoint(other.synsets):
            return 0.0
        return len(self.synsets & other.synsets) / len(self.synsets | other.synsets)


def _merge_concept(concepts: list[_Concept], text: str) -> _Concept:
    """Merges `text` into the most similar of `concepts`, or appends a new concept if none is similar."""
    lemma = " ".join(text.lower().split())
    new_concept = _Concept({lemma}, get_synsets(lemma))
    nearest_concept = max(concepts, key=new_concept.compute_similarity, default=None)
    if nearest_concept is None or not new_concept.compute_similarity(nearest_concept):
        concepts.append(new_concept)
        return new_concept
    nearest_concept.lemmas.add(lemma)
    nearest_concept.synsets |= new_concept.synsets
    return nearest_concept


def _is_match(first: tuple[_Concept, ...], second: tuple[_Concept, ...]) -> bool:
    return len(first) == len(second) and all(map(_Concept.compute_similarity, first, second))


class SceneGraph:
    """The union of `tuples`, with synonyms merged."""

    def __init__(self, tuples: Iterable[Sequence[str]]) -> None:
        self._objects: list[_Concept] = []
        for subject, *predicate in tuples:
            subject_node = _merge_concept(self._objects, subject)
            match predicate:
                case [attribute]:
                    _merge_concept(subject_node.attributes, attribute)
                case [relation, target]:
                    target_node = _merge_concept(self._objects, target)
                    _merge_concept(subject_node.relations.setdefault(target_node, []), relation)

    def _iterate_tuples(self) -> Iterator[tuple[_Concept, ...]]:
        for node in self._objects:
            yield (node,)
            yield from ((node, attribute) for attribute in node.attributes)
            for target, relations in node.relations.items():
                yield from ((node, relation, target) for relation in relations)

    def compute_f_score(self, reference: "SceneGraph") -> float:
        """Returns the F1 score of the tuples. As in the official scorer, several may match one reference tuple."""
        hypothesis_tuples = list(self._iterate_tuples())
        reference_tuples = list(reference._iterate_tuples())
        match_count = sum(
            any(_is_match(hypothesis_tuple, reference_tuple) for reference_tuple in reference_tuples)
            for hypothesis_tuple in hypothesis_tuples
        )
        return 2 * match_count / (len(hypothesis_tuples) + len(reference_tuples)) if match_count else 0.0
