"""Texts of any length, through any text encoder. A long text is split into chunks, and nothing is cut."""

import itertools
import re
from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from multi_token.errors import InputError, MultiTokenError
from multi_token.media import limits
from multi_token.media.source import Access
from multi_token.modalities.base import ModalitySettings, pool, pooled_count
from multi_token.modalities.towers import EncoderModality
from multi_token.settings.text import decode_text

_CHUNKS_A_BATCH = 16
_PIECE_CHARACTERS = 100_000
_LAST_GAP = re.compile(r"\A.*\w \w", re.DOTALL)


class DocumentSettings(ModalitySettings):
    chunk_tokens: int | None = Field(None, ge=8)  # Default: what the encoder takes, at most 512.


class Document(EncoderModality[list[list[int]]]):
    """Pooling and `tokens` apply to each chunk."""

    Settings = DocumentSettings
    defaults = {
        "placeholder": "<document>",
        "data_key": "documents",
        "pooling": "mean",
        "projector": "expand",
        "tokens": 4,
    }
    media_type = "text"

    def __init__(self, settings: DocumentSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.tokenizer = self.load_part(AutoTokenizer, f"the tokenizer that {settings.builder} needs")
        self.encoder = self.load_tower(["input_ids"])
        longest = min(self.tokenizer.model_max_length, _positions(self.encoder))
        if (settings.chunk_tokens or 0) > longest:
            raise MultiTokenError(f"{settings.encoder} takes at most {longest} tokens. Lower chunk_tokens.")
        self.chunk_tokens = settings.chunk_tokens or min(longest, 512)
        bare, framed = (self._ids("a", framed=framed) for framed in (False, True))
        start = next(index for index in range(len(framed)) if framed[index : index + len(bare)] == bare)
        self.opening, self.closing = framed[:start], framed[start + len(bare) :]  # [CLS] and the like.
        self._adds_spaces = self._ids("a", framed=False) * 2 == self._ids("a a", framed=False)
        self.feature_size = self.try_twice(lambda: self.encode([self.decode("text")])).shape[1]

    def _ids(self, text: str, *, framed: bool) -> list[int]:
        return self.tokenizer(text, add_special_tokens=framed, verbose=False)["input_ids"]

    def read(self, item: object, access: Access) -> object:
        """A string is the text itself. A file is named by {"path": ...}, {"url": ...} or a data: URI."""
        is_text = isinstance(item, str) and not item.startswith(("data:text/", "data:application/octet-stream;"))
        return item if is_text else access.read(item)

    def decode(self, content: object) -> list[list[int]]:
        ids = [token for piece in self._pieces(_text_of(content)) for token in piece]
        size = self._room
        return [self.opening + ids[start : start + size] + self.closing for start in range(0, len(ids) or 1, size)]

    def exceeds(self, content: object, tokens: int) -> bool:
        rows = pooled_count(self.chunk_tokens, self.settings)
        is_read_whole = type(self).decode is Document.decode
        if not is_read_whole or not isinstance(content, str | bytes) or len(content) <= _PIECE_CHARACTERS:
            return False
        counts = itertools.accumulate(map(len, self._pieces(_text_of(content))))
        return any(
            self.settings.token_count(count // self._room * rows) > tokens for count in counts if count >= self._room
        )

    @property
    def _room(self) -> int:
        return self.chunk_tokens - len(self.opening) - len(self.closing)

    def _pieces(self, text: str) -> Iterator[list[int]]:
        """The ids of a long text, a stretch at a time: all at once they take 300 bytes a character.

        Stretches meet at a space between words where there is one, which leaves the ids as they would be.
        """
        start = 0
        while start < len(text):
            stretch = text[start : start + _PIECE_CHARACTERS]
            gap = _LAST_GAP.search(stretch) if start + len(stretch) < len(text) else None
            end = gap.end() - 2 if gap else len(stretch)
            yield self._ids(stretch[:end], framed=False)
            start += end + bool(gap and self._adds_spaces)

    def count_rows(self, item: list[list[int]]) -> int:
        return sum(pooled_count(len(chunk), self.settings) for chunk in item)

    def encode(self, items: list[list[list[int]]]) -> list[Tensor]:
        chunks = [torch.tensor(chunk) for item in items for chunk in item]
        pooled: list[Tensor] = []
        for start in range(0, len(chunks), _CHUNKS_A_BATCH):
            batch = chunks[start : start + _CHUNKS_A_BATCH]
            ids = torch.nn.utils.rnn.pad_sequence(
                batch, batch_first=True, padding_value=self.tokenizer.pad_token_id or 0
            )
            mask = torch.arange(ids.shape[1]) < torch.tensor([len(chunk) for chunk in batch])[:, None]
            states, _ = self.run(self.encoder, input_ids=ids, attention_mask=mask.long())
            pooled += [pool(rows[: len(chunk)], self.settings) for rows, chunk in zip(states, batch, strict=True)]
        remaining = iter(pooled)
        return [torch.cat([next(remaining) for _ in item]) for item in items]


def _text_of(content: object) -> str:
    if isinstance(content, bytes):
        limits.enforce(len(content), 4 * limits.MAX_CHARACTERS, "bytes")
    text = decode_text(content) if isinstance(content, bytes) else content
    if not isinstance(text, str) or not text or text.isspace():
        raise InputError("a document must be a text that is not empty")
    limits.enforce(len(text), limits.MAX_CHARACTERS, "characters")
    return text


def _positions(encoder: PreTrainedModel) -> int:
    """RoBERTa and its kin start to count after their padding's index."""
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return getattr(encoder.config, "max_position_embeddings", 512) - (0 if padding is None else padding + 1)
