"""SPICE (Anderson et al., 2016)."""

from collections.abc import Sequence
from itertools import chain

from keras_align.errors import UserError
from keras_align.metrics.scene_graphs.graph import GraphTuples, SceneGraph
from keras_align.metrics.scene_graphs.parser import MODEL_NAME, load_pipeline, parse_captions
from keras_align.metrics.score import Score, validate_corpus


def spice(hypotheses: Sequence[str | GraphTuples], references: Sequence[Sequence[str | GraphTuples]]) -> Score:
    """Computes SPICE for English, with spaCy instead of the official parser. Requires the `spice` extra.

    Args:
        hypotheses: One caption or scene graph per image. A graph is a list of (object,), (object, attribute) and
            (subject, relation, object) tuples.
        references: A list of captions or graphs per image.

    Returns:
        A `Score` whose corpus score is the mean over the images.
    """
    validate_corpus(hypotheses, references)
    captions = list(dict.fromkeys(item for item in chain(hypotheses, *references) if isinstance(item, str)))
    parsed_captions = dict(zip(captions, parse_captions(captions), strict=True)) if captions else {}

    def build_graph(items: Sequence[str | GraphTuples]) -> SceneGraph:
        graphs = [parsed_captions[item] if isinstance(item, str) else _validate_graph(item) for item in items]
        return SceneGraph(chain(*graphs))

    scores = [
        build_graph([hypothesis]).compute_f_score(build_graph(image_references))
        for hypothesis, image_references in zip(hypotheses, references, strict=True)
    ]
    parser_name = f"{MODEL_NAME}-{load_pipeline().meta['version']}" if captions else "none"
    return Score.from_fractions(scores, f"SPICE|parser:{parser_name}")


def _validate_graph(graph: GraphTuples) -> GraphTuples:
    for elements in graph:
        has_valid_length = not isinstance(elements, str) and 1 <= len(elements) <= 3
        if not has_valid_length or not all(isinstance(element, str) for element in elements):
            raise UserError(
                "A scene graph must be a list of (object,), (object, attribute) and (subject, relation, object) "
                f"tuples of strings, and `references` a list of such graphs per image. Received the tuple {elements!r}"
            )
    return graph
