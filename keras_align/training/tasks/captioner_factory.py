"""Building a new captioner from the arguments of `train_captioner`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_align import layers, models
from keras_align.data import RegionFile, relation_class_ids
from keras_align.errors import UserError
from keras_align.models.saving import require_serializable
from keras_align.text import Tokenizer
from keras_align.types import FilePath
from keras_align.vision import DEFAULT_BACKBONE, load_backbone

# For each encoder input, the metadata field that tells clients its size, and the axis that has that size.
_SIZE_FIELDS = {"image": ("image_side", 1), "masks": ("mask_side", 2), "region_features": ("feature_width", 2)}


class CaptionerFactory:
    """Passes a builder the data-dependent arguments that its signature names, and rejects those that it would ignore.

    Args:
        architecture: A name from `ka.models.CAPTIONERS`, or a builder function.
        backbone: Anything that `ka.vision.load_backbone` takes, or `None` for the default.
        regions: The regions, for a builder with a `class_names` parameter.
        relations: The relation classifier, for a builder with a `semantic` parameter.
        image_side: The input size of the backbone, or of a builder with an `image_side` parameter.
        model_options: Further arguments of the builder.
    """

    def __init__(
        self,
        architecture: str | Callable[..., models.Seq2Seq],
        backbone: FilePath | keras.Model | None,
        regions: RegionFile | None,
        relations: layers.RelationClassifier | None,
        image_side: int | None,
        model_options: Mapping[str, Any],
    ) -> None:
        self._architecture = architecture
        self._backbone_source = backbone
        self._image_side = image_side
        name = getattr(architecture, "__name__", architecture)
        builder = architecture if callable(architecture) else models.CAPTIONERS[architecture]
        parameters = inspect.signature(builder).parameters

        derived_options: dict[str, Any] = {}
        if regions is None and "class_names" in parameters:
            raise UserError(f"{name} requires regions: pass --regions FILE.")
        if regions is not None:
            if "class_names" not in parameters:
                raise UserError(f"{name} reads no regions; omit `regions`.")
            derived_options["class_names"] = regions.class_names
            if regions.feature_width is not None and "feature_width" in parameters:
                derived_options["feature_width"] = regions.feature_width
        if relations is not None:
            if "semantic" not in parameters or regions is None:
                raise UserError(f"{name} has no semantic graph; omit `relations`.")
            if model_options.get("graph") == "spatial":
                raise UserError("`graph='spatial'` uses no relation classifier; omit `relations`.")
            class_ids = relation_class_ids(regions.class_names, relations.class_names)
            derived_options["semantic"] = layers.SemanticRelations(relations, class_ids)
        if image_side is not None and "image_side" in parameters:
            derived_options["image_side"] = image_side

        self._has_backbone = "grid" in parameters and "feature_width" not in derived_options
        condition = " with a file of region features" if "feature_width" in derived_options else ""
        if backbone is not None and not self._has_backbone:
            raise UserError(f"{name} uses no backbone{condition}; omit `backbone`.")
        if image_side is not None and not self._has_backbone and "image_side" not in parameters:
            raise UserError(f"{name} does not resize images{condition}; omit `image_side`.")
        for option in model_options:
            if option in derived_options or (option == "grid" and self._has_backbone):
                raise UserError(f"`{option}` is derived from the backbone, the regions or the relations; omit it.")
        self._builder_options = {**model_options, **derived_options}

    @functools.cached_property
    def backbone(self) -> keras.Model | None:
        """The frozen backbone, loaded on first use; `None` if the model has none."""
        if not self._has_backbone:
            return None
        if isinstance(self._backbone_source, keras.Model):
            require_serializable(self._backbone_source)
        source = DEFAULT_BACKBONE if self._backbone_source is None else self._backbone_source
        return load_backbone(source, self._image_side)

    def build_model(self, tokenizer: Tokenizer) -> models.Seq2Seq:
        """Returns a new captioner without its backbone, with the metadata that clients need to prepare its inputs."""
        options = dict(self._builder_options)
        if self.backbone is not None:
            options["grid"] = tuple(self.backbone.output.shape[1:])
        if callable(self._architecture):
            model = self._architecture(tokenizer, **options)
            require_serializable(model)
        else:
            model = models.build(self._architecture, tokenizer, **options)
        metadata_fields = {"class_names": options.get("class_names", [])}
        for tensor in model.encoder.inputs:
            if tensor.name in _SIZE_FIELDS:
                field_name, axis = _SIZE_FIELDS[tensor.name]
                metadata_fields[field_name] = tensor.shape[axis]
        model.metadata = dataclasses.replace(model.metadata, **metadata_fields)
        return model
