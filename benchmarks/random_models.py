"""Random models in the shapes of real ones. Nothing is downloaded, and no model is ever in memory."""

import json
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MISTRAL_7B = {"sliding_window": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMALL |= {**MISTRAL_7B, "num_key_value_heads": 3, "tie_word_embeddings": True}  # SmolLM2-135M's
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
SHARD_BYTES = 5 * 10**9


def write_tokenizer(folder: Path, size: int) -> None:
    """A token for each byte, and then made-up ones. llama.cpp needs at least one merge."""
    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ"]
    pieces += [f"Ġw{number}" for number in range(size - len(pieces))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("Ġ", "Ġ")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names).save_pretrained(folder)


def write_lm(folder: Path, **shape: object) -> Path:
    """In bfloat16 and in shards, as published. Layers repeat their numbers, which no kernel can notice."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    config = tf.MistralConfig(**shape, dtype="bfloat16", architectures=["MistralForCausalLM"])
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in tf.MistralForCausalLM(config).named_parameters()}
    config.save_pretrained(folder)
    write_tokenizer(folder, config.vocab_size)
    torch.manual_seed(0)
    numbers = {
        size: (torch.randn(size) * 0.02 if len(size) > 1 else torch.ones(size)).bfloat16()
        for size in sorted(set(shapes.values()))
    }
    shards, written = {}, 0
    for name, size in shapes.items():
        shards[name] = f"model-{written // SHARD_BYTES}.safetensors"
        written += numbers[size].nbytes
    for file in set(shards.values()):
        save_file(
            {name: numbers[shapes[name]].clone() for name in shards if shards[name] == file},
            folder / file,
            {"format": "pt"},
        )
    index.write_text(json.dumps({"metadata": {"total_size": written}, "weight_map": shards}))
    return folder


def write_whisper(folder: Path) -> Path:
    """whisper-small's encoder."""
    if not (folder / "preprocessor_config.json").exists():
        sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
        tf.WhisperModel(tf.WhisperConfig(**sizes, decoder_layers=1, decoder_attention_heads=12)).save_pretrained(folder)
        tf.WhisperFeatureExtractor().save_pretrained(folder)
    return folder
