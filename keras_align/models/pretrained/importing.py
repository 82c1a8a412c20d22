"""Importing a pretrained encoder-decoder checkpoint as a `Seq2Seq`."""

import logging
import os

from keras_align.errors import UserError
from keras_align.models.pretrained import marian, t5
from keras_align.models.pretrained.config import Config
from keras_align.models.pretrained.files import CONFIG_NAME, GENERATION_CONFIG_NAME, CheckpointFiles
from keras_align.models.pretrained.search_defaults import convert_generation_settings, is_translation_task
from keras_align.models.pretrained.tokenizers import load_tokenizer
from keras_align.models.pretrained.weights import CheckpointWeights
from keras_align.models.seq2seq import Seq2Seq
from keras_align.runtime.source_spec import SourceKind, SourceSpec

_logger = logging.getLogger(__name__)

_IMPORTERS = {"marian": marian.import_marian, "mt5": t5.import_t5, "t5": t5.import_t5}
_DEFAULTS = marian.DEFAULTS | t5.DEFAULTS


def load_pretrained(name_or_directory: str | os.PathLike[str], source_prefix: str = "") -> Seq2Seq:
    """Imports a T5 (v1.0, v1.1, FLAN-T5, mT5) or Marian (OPUS-MT) checkpoint in the Hugging Face format.

    Only JSON, SentencePiece and safetensors files are read, so no code from the checkpoint runs.

    Args:
        name_or_directory: A local directory, or a name on the Hugging Face Hub such as "google-t5/t5-small".
        source_prefix: Text that the tokenizer puts before every source, such as "translate English to German: " or
            ">>fra<< ". It is saved with the model and its exports.

    Returns:
        The model, with its tokenizer. Its `search` holds the checkpoint's generation settings, and those of the
        published task that has `source_prefix`, if any. A logged warning lists the settings that have no equivalent.

    Raises:
        UserError: If the architecture or an option is unsupported, or a weight is missing, unused or misshapen.
    """
    files = CheckpointFiles(name_or_directory)
    config = _read_config(files)
    tokenizer = load_tokenizer(files.directory, config.values, source_prefix)
    generation_values = files.read_json(GENERATION_CONFIG_NAME)
    generation_config = None if generation_values is None else Config(generation_values, GENERATION_CONFIG_NAME)
    search, ignored_settings = convert_generation_settings(
        config, generation_config, source_prefix, tokenizer.special_ids
    )
    model_type = config.get("model_type", "")
    weights = CheckpointWeights(files.fetch_weight_paths())
    encoder, decoder, head, _ = _IMPORTERS[model_type](config, weights)
    weights.require_all_used()
    if ignored_settings:
        descriptions = ", ".join(f"{name}={value}" for name, value in ignored_settings.items())
        _logger.warning(
            "These generation settings of %s have no equivalent and are ignored: %s", files.name, descriptions
        )
    # Translation models are trained on single sentences; any other task needs its whole input.
    source_spec = SourceSpec(SourceKind.TOKENS, split_sentences=is_translation_task(config, source_prefix))
    return Seq2Seq(encoder, decoder, head, tokenizer, search=search, source_spec=source_spec, name=model_type)


def _read_config(files: CheckpointFiles) -> Config:
    """Returns the config of a supported architecture, with the defaults of that architecture."""
    config = Config(files.read_json(CONFIG_NAME) or {}, CONFIG_NAME)
    model_type = config.get("model_type", "")
    if model_type not in _IMPORTERS:
        raise UserError(
            f"`model_type` in the {CONFIG_NAME} of {files.name} must be one of {', '.join(_IMPORTERS)}. "
            f"Received: model_type={model_type!r}"
        )
    config.require_default("is_encoder_decoder", True)
    config.require_default("quantization_config", None)
    config.require_default("auto_map", None)  # names the checkpoint's own model code
    return Config(_DEFAULTS[model_type] | config.values, CONFIG_NAME)
