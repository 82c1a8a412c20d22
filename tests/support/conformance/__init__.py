"""The cases and helpers of the conformance suite, which every public layer and every model builder must pass."""

from support.conformance.inputs import SOURCE_LENGTH, TARGET_LENGTH, VOCABULARY_SIZE, make_padded_ids
from support.conformance.layer_case import LayerCase
from support.conformance.layer_cases import build_all_layers_model, collect_layer_cases
from support.conformance.model_cases import TOY_MODEL_OPTIONS, CaptionerCase, ModelCase, collect_model_cases

__all__ = [
    "SOURCE_LENGTH",
    "TARGET_LENGTH",
    "TOY_MODEL_OPTIONS",
    "VOCABULARY_SIZE",
    "CaptionerCase",
    "LayerCase",
    "ModelCase",
    "build_all_layers_model",
    "collect_layer_cases",
    "collect_model_cases",
    "make_padded_ids",
]
