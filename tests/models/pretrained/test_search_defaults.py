"""The conversion of transformers' generation settings."""

import keras_align as ka
from keras_align.models.pretrained.config import Config
from keras_align.models.pretrained.search_defaults import convert_generation_settings

SUMMARIZATION = {"prefix": "summarize: ", "num_beams": 4, "min_length": 30, "max_length": 200, "early_stopping": True}
T5_CONFIG = {"model_type": "t5", "task_specific_params": {"summarization": SUMMARIZATION}}


def convert(config, generation_config=None, source_prefix=""):
    generation_config = generation_config and Config(generation_config, "generation_config.json")
    special_ids = ka.SpecialIds(pad=9, start=9, end=0)
    return convert_generation_settings(Config(config, "config.json"), generation_config, source_prefix, special_ids)


def test_prefix_selects_the_published_task():
    options, ignored_settings = convert(T5_CONFIG, {"num_beams": 2}, "summarize:")
    assert (options.beam_size, options.min_length, options.max_length, options.max_length_ratio) == (4, 30, 199, None)
    assert ignored_settings == {"early_stopping": True}


def test_answer_is_greedy_and_not_limited_by_the_source_length():
    options, ignored_settings = convert(T5_CONFIG, source_prefix="question: ")
    assert (options.beam_size, options.min_length, options.max_length, options.max_length_ratio) == (1, 0, 1024, None)
    assert ignored_settings == {}


def test_model_config_applies_only_without_a_generation_config():
    config = {"model_type": "marian", "num_beams": 6, "bad_words_ids": [[9]], "repetition_penalty": 1.0}
    options, ignored_settings = convert(config)
    assert (options.beam_size, options.max_length_ratio, ignored_settings) == (6, 3.0, {})
    options, ignored_settings = convert(config, {"bad_words_ids": [[5]], "max_new_tokens": 7, "min_new_tokens": 2})
    assert (options.beam_size, options.max_length, options.min_length) == (1, 7, 3)
    assert ignored_settings == {"bad_words_ids": [[5]]}


def test_sampling_needs_do_sample():
    assert not convert(T5_CONFIG, {"temperature": 0.7})[0].is_sampling
    options, ignored_settings = convert(T5_CONFIG, {"do_sample": True, "temperature": 0.7, "num_beams": 2})
    assert (options.beam_size, options.temperature, options.top_k, options.top_p) == (1, 0.7, 50, None)
    assert ignored_settings == {"num_beams": 2}
