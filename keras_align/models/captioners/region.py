"""Captioners that read an image's regions."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_align import layers
from keras_align.arguments import require_choice, require_range
from keras_align.errors import UserError
from keras_align.models.captioners.grid import GridShape, create_cell, pool_grid
from keras_align.models.components import ModelComponents
from keras_align.models.mask_layers import CountMask, MaskedMean
from keras_align.models.sizes import Size
from keras_align.runtime.metadata import Metadata

_DEFAULT_SEMANTIC_WEIGHT = 0.7


def build_up_down(
    embedding: layers.TokenEmbedding,
    size: Size,
    grid: GridShape | None = None,
    feature_width: int | None = None,
    class_names: Sequence[str] = (),
    use_classes: bool = True,
    cell: str = "lstm",
    units: int | None = None,
) -> ModelComponents:
    """Builds Up-Down (Anderson et al., 2018): attention over detected regions.

    Args:
        embedding: The token embedding.
        size: The model's dimensions.
        grid: The shape of the backbone's features, from which each region's features are pooled.
        feature_width: In place of `grid`, the size of precomputed region features.
        class_names: The detector's classes.
        use_classes: Whether each region's class probabilities are added to its features.
        cell: "lstm" or "gru".
        units: The state size of each of the two cells. Defaults to twice `size.width`.

    Returns:
        The encoder, the decoder and the metadata.
    """
    builder = _RegionModelBuilder(size, grid, feature_width, class_names, use_classes, cell, units)
    memory = builder.create_memory(builder.embed_regions(builder.region_features))
    return builder.assemble_components(memory, builder.create_decoder(embedding))


def build_gcn_lstm(
    embedding: layers.TokenEmbedding,
    size: Size,
    grid: GridShape | None = None,
    feature_width: int | None = None,
    class_names: Sequence[str] = (),
    use_classes: bool = True,
    cell: str = "lstm",
    units: int | None = None,
    semantic: layers.SemanticRelations | None = None,
    graph: str | None = None,
    semantic_share: float | None = None,
) -> ModelComponents:
    """Builds GCN-LSTM (Yao et al., 2018): Up-Down on regions refined by graph convolution.

    `embedding`, `size`, `grid`, `feature_width`, `class_names`, `use_classes`, `cell` and `units` are as in
    `build_up_down`.

    Args:
        semantic: The layer that labels the edges of the semantic graph.
        graph: "spatial", "semantic" or "both". Defaults to "both" if `semantic` is given, and else to "spatial". With
            both, two captioners that share no weights train side by side, and generation mixes their probabilities.
        semantic_share: With both graphs, the weight of the semantic captioner in that mixture. Defaults to 0.7.

    Returns:
        The encoder, the decoder, the metadata and, with both graphs, the head.
    """
    builder = _RegionModelBuilder(size, grid, feature_width, class_names, use_classes, cell, units)
    graph = graph or ("spatial" if semantic is None else "both")
    require_choice("graph", graph, ("spatial", "semantic", "both"))
    _require_classifier_used(graph, semantic)
    if graph != "both" and semantic_share is not None:
        raise UserError(f"`semantic_share` has no effect unless `graph` is 'both'. Received: graph={graph!r}")
    memories = tuple(
        builder.create_memory(builder.apply_gcn(builder.embed_regions(builder.region_features), name, semantic))
        for name in (("semantic", "spatial") if graph == "both" else (graph,))
    )
    if graph != "both":
        return builder.assemble_components(memories[0], builder.create_decoder(embedding))

    semantic_share = _DEFAULT_SEMANTIC_WEIGHT if semantic_share is None else semantic_share
    require_range("semantic_share", semantic_share, minimum=0, maximum=1)
    embeddings = [embedding, layers.TokenEmbedding(embedding.vocabulary_size, embedding.width, embedding.pad_id)]
    decoder = layers.FusedDecoder([builder.create_decoder(member) for member in embeddings], name="decoder")
    heads = [layers.OutputHead(member) for member in embeddings]
    head = layers.FusedHead(heads, [semantic_share, 1 - semantic_share], name="head")
    return builder.assemble_components(memories, decoder, head)


def build_hip(
    embedding: layers.TokenEmbedding,
    size: Size,
    grid: GridShape,
    class_names: Sequence[str] = (),
    use_classes: bool = True,
    cell: str = "lstm",
    units: int | None = None,
    semantic: layers.SemanticRelations | None = None,
    graph: str | None = None,
) -> ModelComponents:
    """Builds HIP (Yao et al., 2019): Up-Down on a tree of the image, its regions and their masked instances.

    `embedding`, `size`, `grid`, `class_names`, `use_classes`, `cell` and `units` are as in `build_up_down`.

    Args:
        semantic: The layer that labels the edges of the semantic graph.
        graph: "spatial" or "semantic", to refine the tree's outputs by graph convolution. Defaults to "semantic" if
            `semantic` is given, and else to no graph.

    Returns:
        The encoder, the decoder and the metadata.
    """
    _require_classifier_used(graph, semantic)
    builder = _RegionModelBuilder(size, grid, None, class_names, use_classes, cell, units)
    masks = builder.add_input("masks", (None, *grid[:2]))
    instance_features = layers.RegionPooling()(builder.boxes, builder.image_size, builder.features, masks)
    regions, image_vector = layers.HierarchyEncoder(size.width, return_image=True)(
        builder.embed_regions(builder.region_features),
        builder.embed_regions(instance_features),
        builder.boxes,
        regions_mask=builder.region_mask,
    )
    if graph or semantic is not None:
        regions = builder.apply_gcn(regions, graph or "semantic", semantic)
    memory = builder.create_memory(regions, image_vector)
    return builder.assemble_components(memory, builder.create_decoder(embedding))


def _require_classifier_used(graph: str | None, semantic: layers.SemanticRelations | None) -> None:
    if graph == "spatial" and semantic is not None:
        raise UserError("`graph='spatial'` uses no relation classifier; remove `semantic` (--relations).")


class _RegionModelBuilder:
    """Holds the inputs of a region encoder, and the construction steps that the three architectures share."""

    def __init__(
        self,
        size: Size,
        grid: GridShape | None,
        feature_width: int | None,
        class_names: Sequence[str],
        use_classes: bool,
        cell: str,
        units: int | None,
    ) -> None:
        if (grid is None) == (feature_width is None):
            raise UserError(
                "Exactly one of `grid` and `feature_width` must be given. "
                f"Received: grid={grid}, feature_width={feature_width}"
            )
        self.size = size
        self.cell = cell
        self.units = units
        self.grid = grid
        self.class_names = list(class_names)
        self.num_classes = len(class_names) if use_classes else 0
        self.inputs: list[keras.KerasTensor] = []
        self.reports: dict[str, keras.KerasTensor] = {}
        self.relation_names: dict[str, list[str]] = {}
        if grid:
            self.features = self.add_input("features", grid)
        else:
            self.features = self.add_input("region_features", (None, feature_width))
        self.boxes = self.add_input("boxes", (None, 4))
        self.image_size = self.add_input("image_size", (2,))
        self.classes = self.add_input("classes", (None,), "int32")
        self.confidences = self.add_input("confidences", (None,))
        # A server pads batches with arbitrary values, so only a count can tell which regions are valid.
        self.region_mask = CountMask()(self.boxes, self.add_input("region_count", (), "int32"))
        self.region_features = self.features
        if grid:
            self.region_features = layers.RegionPooling()(self.boxes, self.image_size, self.features)

    def add_input(self, name: str, shape: tuple[int | None, ...], dtype: str = "float32") -> keras.KerasTensor:
        self.inputs.append(keras.Input(shape, dtype=dtype, name=name))
        return self.inputs[-1]

    def embed_regions(self, features: keras.KerasTensor) -> keras.KerasTensor:
        embedding = layers.RegionEmbedding(2 * self.size.width, self.num_classes)
        features = keras.layers.Dropout(self.size.dropout)(layers.LayerNorm()(features, mask=self.region_mask))
        return embedding(features, self.boxes, self.image_size, self.classes, self.confidences)

    def apply_gcn(
        self, regions: keras.KerasTensor, graph: str, semantic: layers.SemanticRelations | None
    ) -> keras.KerasTensor:
        require_choice("graph", graph, ("spatial", "semantic"))
        if graph == "spatial":
            relations = layers.SpatialRelations()(self.boxes, self.image_size, boxes_mask=self.region_mask)
            label_names: Sequence[str] = layers.SpatialRelations.NAMES
        elif semantic is None:
            raise UserError("The semantic graph needs a trained relation classifier: pass --relations RUN.")
        else:
            relations = semantic(self.boxes, self.classes, boxes_mask=self.region_mask)
            label_names = semantic.classifier.predicates
        self.reports[f"{graph}_relations"] = relations
        self.relation_names[f"{graph}_relations"] = list(label_names)
        # With all-positive features, the messages of all edges would add up and dominate the self-loop term.
        normalized = layers.LayerNorm()(regions)
        return layers.GCNRelationEncoder(len(label_names))(normalized, relations, regions_mask=self.region_mask)

    def create_memory(self, regions: keras.KerasTensor, summary: keras.KerasTensor | None = None) -> tuple[Any, Any]:
        """Returns the regions and their summary v̄."""
        regions = keras.layers.Dropout(self.size.dropout)(layers.LayerNorm()(regions))
        if summary is None:
            summary = MaskedMean()(regions, self.region_mask)
        if self.grid:  # detected boxes omit the background, which the grid's mean supplies
            summary = keras.layers.Concatenate()([summary, pool_grid(self.features, self.size)])
        # Projected once here, since the decoder reads it at every step.
        return regions, keras.layers.Dense(self.size.width, activation="tanh")(summary)

    def create_decoder(self, embedding: layers.TokenEmbedding) -> layers.Decoder:
        cells = keras.layers.StackedRNNCells([create_cell(self.cell, self.units, self.size) for _ in range(2)])
        return layers.UpDownDecoder(embedding, cells, layers.SoftAttention(self.size.width), self.size.dropout)

    def assemble_components(
        self, memory: Any, decoder: layers.Decoder, head: layers.FusedHead | None = None
    ) -> ModelComponents:
        outputs = (memory, self.region_mask, self.reports) if self.reports else (memory, self.region_mask)
        metadata = Metadata(class_names=self.class_names, relation_names=self.relation_names)
        return ModelComponents(keras.Model(self.inputs, outputs, name="encoder"), decoder, head, metadata)
