"""Converting a checkpoint's generation settings to `SearchOptions`."""

from typing import Any

from keras_align.generation import SearchOptions
from keras_align.models.pretrained.config import Config
from keras_align.runtime.tokenizer import MAX_PIECES
from keras_align.text import SpecialIds

# transformers divides by L^α. Our ((5 + L) / 6)^α has the local exponent α·L / (5 + L), so α must be larger.
_LENGTH_PENALTY_FACTOR = 1.3
_TRANSLATION_LENGTH_RATIO = 3.0  # Marian's own limit
_DEFAULT_TOP_K = 50  # of transformers
# The settings of transformers' `generate` that have no equivalent, and the value at which each has no effect.
_UNSUPPORTED_SETTINGS: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "diversity_penalty": 0,
    "early_stopping": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_p": 0,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "renormalize_logits": False,
    "repetition_penalty": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
}


def convert_generation_settings(
    config: Config, generation_config: Config | None, source_prefix: str, special_ids: SpecialIds
) -> tuple[SearchOptions, dict[str, Any]]:
    """Returns the checkpoint's default search options, and the generation settings that they do not reproduce.

    Args:
        config: The model's config, which holds the generation settings of a checkpoint without a generation config.
        generation_config: The generation config, if there is one.
        source_prefix: If it is the prefix of a task in `task_specific_params`, that task's settings take precedence.
        special_ids: The search never outputs their padding and BOS ids.
    """
    _, task_settings = _find_task(config, source_prefix)
    base_settings = generation_config or config
    settings = Config(base_settings.values | task_settings, base_settings.file_name)
    # A summary or an answer has no relation to the length of its source.
    is_translation = is_translation_task(config, source_prefix)
    # transformers counts the BOS token in `max_length`. Without one it stops at 20 tokens, which would truncate text.
    max_length = settings.get("max_new_tokens", settings.get("max_length", MAX_PIECES + 1) - 1)
    options = SearchOptions(
        beam_size=settings.get("num_beams", 1),
        length_penalty=round(_LENGTH_PENALTY_FACTOR * max(settings.get("length_penalty", 1.0), 0.0), 6),
        max_length=max_length,
        max_length_ratio=_TRANSLATION_LENGTH_RATIO if is_translation else None,
        min_length=_get_min_length(settings),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
    )
    ignored_settings = _find_ignored_settings(settings, special_ids)
    if settings.get("do_sample", False):
        top_p = settings.get("top_p", 1.0)
        options = options.with_changes(
            temperature=settings.get("temperature", 1.0),
            top_k=settings.get("top_k", _DEFAULT_TOP_K) or None,
            top_p=top_p if top_p < 1 else None,
        )
    return options, ignored_settings


def is_translation_task(config: Config, source_prefix: str) -> bool:
    """Returns whether the checkpoint is a Marian model, or `source_prefix` selects a published translation task."""
    task_name, _ = _find_task(config, source_prefix)
    return config.get("model_type", "") == "marian" or task_name.startswith("translation")


def _find_task(config: Config, source_prefix: str) -> tuple[str, dict[str, Any]]:
    """Returns the name and the settings of the published task that has `source_prefix`, or empty values."""
    for name, settings in config.get("task_specific_params", dict[str, Any]()).items():
        if isinstance(settings, dict) and str(settings.get("prefix", "")).strip() == source_prefix.strip() != "":
            return name, settings
    return "", {}


def _get_min_length(settings: Config) -> int:
    # transformers' `min_length` counts BOS but not EOS, and ours the reverse. `min_new_tokens` counts neither.
    if "min_new_tokens" in settings.values:
        return settings.get("min_new_tokens", 0) + 1
    return settings.get("min_length", 0)


def _find_ignored_settings(settings: Config, special_ids: SpecialIds) -> dict[str, Any]:
    ignored_settings = {
        name: settings.values[name]
        for name, neutral_value in _UNSUPPORTED_SETTINGS.items()
        if settings.values.get(name, neutral_value) != neutral_value
    }
    if ignored_settings.get("bad_words_ids") == [[special_ids.pad]]:  # the search suppresses it anyway
        del ignored_settings["bad_words_ids"]
    if settings.get("length_penalty", 1.0) < 0:
        ignored_settings["length_penalty"] = settings.values["length_penalty"]
    if settings.get("do_sample", False) and settings.get("num_beams", 1) > 1:
        ignored_settings["num_beams"] = settings.values["num_beams"]
    return ignored_settings
