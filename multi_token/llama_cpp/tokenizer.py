"""A tokenizer in a GGUF file. llama.cpp knows each way of splitting text by a name, and cannot be given another."""

import json
import re
from collections.abc import Iterator

import gguf
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from multi_token.inputs.template import PromptBuilder

# Each way is told from the others by the pieces into which it splits this text.
_SAMPLE = "He'S got 12345 camelCase (ok)\n\n"
_SPLITS = {
    "He|'|S| got| 12345| camelCase| (|ok|)|\n\n": "gpt-2",
    "He|'|S| got| |1|2|3|4|5| camelCase| (|ok|)|\n\n": "smollm",
    "He|'S| got| |123|45| camelCase| (|ok|)\n\n": "llama-bpe",
    "He|'S| got| |1|2|3|4|5| camelCase| (|ok|)\n\n": "qwen2",
    "He|'S| got| |1|2|3|4|5| camel|Case| (|ok|)\n\n": "tekken",
}
_SPACE = "▁"


def _is_sentencepiece(backend: Tokenizer) -> bool:
    return bool(getattr(backend.model, "byte_fallback", False))


def _split_name(backend: Tokenizer) -> str | None:
    pieces = backend.pre_tokenizer.pre_tokenize_str(_SAMPLE) if backend.pre_tokenizer else []
    return _SPLITS.get("|".join(piece for piece, _ in pieces).replace("Ġ", " ").replace("Ċ", "\n"))


def obstacle(tokenizer: PreTrainedTokenizerBase) -> str | None:
    backend = tokenizer.backend_tokenizer
    if type(backend.model).__name__ == "BPE" and (_is_sentencepiece(backend) or _split_name(backend)):
        return None
    return (
        "the tokenizer is neither SentencePiece's BPE nor one that splits as GPT-2, SmolLM, Llama 3, Qwen or Tekken do"
    )


def add_tokenizer(writer: gguf.GGUFWriter, *, prompt_builder: PromptBuilder, rows: int, chat_template: str) -> None:
    """`rows` is the size of the embedding table, which may be larger than the tokenizer's."""
    tokenizer = prompt_builder.tokenizer
    backend = tokenizer.backend_tokenizer
    tokens = [backend.id_to_token(index) or f"[PAD{index}]" for index in range(rows)]
    merges: list[list[str]] = json.loads(backend.to_str())["model"]["merges"]
    if _is_sentencepiece(backend):
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        after_control = backend.encode(f"{prompt_builder.renderer.end_of_turn}a", add_special_tokens=False).tokens[1]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(after_control.startswith(_SPACE))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_name(backend))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(list(_types(tokens, prompt_builder)))
    writer.add_eos_token_id(prompt_builder.end_of_turn_id)
    for add, token in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id),
        sorted(prompt_builder.stop_ids - {prompt_builder.end_of_turn_id}),
        strict=False,
    ):
        add(token)
    writer.add_bos_token_id(prompt_builder.end_of_turn_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(False)  # The template writes it where it belongs.
    writer.add_chat_template(chat_template)


def _types(tokens: list[str], prompt_builder: PromptBuilder) -> Iterator[gguf.TokenType]:
    backend, added = prompt_builder.tokenizer.backend_tokenizer, prompt_builder.tokenizer.added_tokens_decoder
    has_bytes = _is_sentencepiece(backend)
    for index, token in enumerate(tokens):
        if index in added:
            yield gguf.TokenType.CONTROL if index in prompt_builder.control_ids else gguf.TokenType.USER_DEFINED
        elif backend.id_to_token(index) is None:
            yield gguf.TokenType.UNUSED
        else:
            yield gguf.TokenType.BYTE if has_bytes and re.fullmatch("<0x..>", token) else gguf.TokenType.NORMAL
