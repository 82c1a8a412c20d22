"""Tiny seeded checkpoints in the layouts that transformers saves, written with NumPy alone."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from support.tokenizer_checkpoints import write_checkpoint, write_json

WIDTH = 12
HIDDEN_WIDTH = 20
_T5 = {"d_model": WIDTH, "d_ff": HIDDEN_WIDTH, "d_kv": 5, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_GATED_T5 = _T5 | {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}
_MARIAN = {"d_model": WIDTH, "encoder_layers": 1, "encoder_ffn_dim": HIDDEN_WIDTH, "encoder_attention_heads": 2}
_MARIAN |= {"decoder_layers": 2, "decoder_ffn_dim": 8, "decoder_attention_heads": 3, "forced_eos_token_id": None}
# The tokenizer, the config, and whether `lm_head.weight` is stored.
VARIANTS = {
    "t5": ("t5", _T5, False),
    "flan": ("t5", _GATED_T5 | {"tie_word_embeddings": False}, True),
    "flan_resaved": ("t5", _GATED_T5 | {"tie_word_embeddings": True, "scale_decoder_outputs": False}, True),
    "mt5": ("mt5", _GATED_T5 | {"tie_word_embeddings": False}, True),
    "marian": ("marian", _MARIAN | {"activation_function": "swish", "scale_embedding": True}, False),
    "marian_separate": ("marian_separate", _MARIAN | {"activation_function": "gelu"}, False),
}
SENTENCES = ["A dog runs.", "the man is waiting for a dog, not 2 or 3"]
TARGETS = ["ein Hund rennt .", "der"]
STEP_COUNT = 8
RECORDED_TOKENS = np.s_[::8]


def list_t5_shapes(config):
    inner_width = config["num_heads"] * config["d_kv"]
    shapes = {"shared.weight": (config["vocab_size"], WIDTH)}
    stacks = {"encoder": ["SelfAttention"], "decoder": ["SelfAttention", "EncDecAttention"]}
    for (stack, attentions), depth in zip(stacks.items(), ["num_layers", "num_decoder_layers"], strict=True):
        shapes[f"{stack}.final_layer_norm.weight"] = (WIDTH,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (8, config["num_heads"])
        for block_index in range(config[depth]):
            for index, module in enumerate([*attentions, "DenseReluDense"]):
                prefix = f"{stack}.block.{block_index}.layer.{index}"
                shapes[f"{prefix}.layer_norm.weight"] = (WIDTH,)
                if module in attentions:
                    matrices = dict.fromkeys("qkv", (inner_width, WIDTH)) | {"o": (WIDTH, inner_width)}
                else:
                    input_names = ["wi_0", "wi_1"] if "feed_forward_proj" in config else ["wi"]
                    matrices = dict.fromkeys(input_names, (HIDDEN_WIDTH, WIDTH)) | {"wo": (WIDTH, HIDDEN_WIDTH)}
                shapes |= {f"{prefix}.{module}.{name}.weight": shape for name, shape in matrices.items()}
    return shapes


def list_marian_shapes(config):
    shapes = {"final_logits_bias": (1, config["decoder_vocab_size"])}
    if config["share_encoder_decoder_embeddings"]:
        shapes["model.shared.weight"] = (config["vocab_size"], WIDTH)
    else:
        shapes["model.encoder.embed_tokens.weight"] = (config["vocab_size"], WIDTH)
        shapes["model.decoder.embed_tokens.weight"] = (config["decoder_vocab_size"], WIDTH)
    for stack, attentions in {"encoder": ["self_attn"], "decoder": ["self_attn", "encoder_attn"]}.items():
        hidden_width = config[f"{stack}_ffn_dim"]
        modules = {"fc1": (hidden_width, WIDTH), "fc2": (WIDTH, hidden_width), "final_layer_norm": (WIDTH,)}
        for attention in attentions:
            modules |= {f"{attention}.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
            modules[f"{attention}_layer_norm"] = (WIDTH,)
        for index in range(config[f"{stack}_layers"]):
            for name, shape in modules.items():
                shapes[f"model.{stack}.layers.{index}.{name}.weight"] = shape
                shapes[f"model.{stack}.layers.{index}.{name}.bias"] = shape[:1]
    return shapes


def update_config(directory: Path, **changes):
    config = json.loads((directory / "config.json").read_bytes()) | changes
    write_json(directory / "config.json", config)
    return config


def write_pretrained(variant: str, parent_directory: Path) -> Path:
    tokenizer_name, settings, has_output_table = VARIANTS[variant]
    (parent_directory / variant).mkdir()
    directory = write_checkpoint(tokenizer_name, parent_directory / variant)
    config = update_config(directory, **settings)
    shapes = list_marian_shapes(config) if config["model_type"] == "marian" else list_t5_shapes(config)
    if has_output_table:
        shapes["lm_head.weight"] = shapes["shared.weight"]
    generator = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed across versions
    weights = {}
    for name, shape in shapes.items():
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        weights[name] = generator.normal(mean, 0.4, shape).astype("float32")
    safetensors.numpy.save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory
