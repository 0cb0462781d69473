"""What an engine and a server can be told."""

import os
from typing import Annotated, Self

from pydantic import BeforeValidator, DirectoryPath, Field, model_validator

from multi_token.settings.base import Names, Settings, as_list


def _as_keys(value: object) -> object:
    return [] if value is None else as_list(value)


class EngineSettings(Settings):
    max_batch_size: int = Field(16, ge=1, description="Answers generated at once.")
    prefill_chunk: int = Field(128, ge=1, description="Prompt tokens in one step, while others are decoding.")
    media_cache_mb: float = Field(256, ge=0, description="Memory for encoded media.")
    kv_cache_mb: float | None = Field(
        None, gt=0, description="Memory for keys and values. Default: half of what is free."
    )
    prefix_cache_mb: float = Field(512, ge=0, description="How much of that may hold earlier prompts.")
    drafts: bool = Field(True, description="Verify several guessed tokens in a step, where that pays.")
    plain: bool = Field(False, description="Use transformers' generate, one request at a time, and no fast path.")
    vllm_url: str | None = Field(None, description="Send embeddings to this vLLM server, which runs the exported LM.")
    vllm_timeout: float = Field(60, gt=0, description="Seconds that vLLM may stay silent.")


class ServerSettings(EngineSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(7860, ge=0, le=65535, description="0 picks a free port.")
    api_key: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_keys)] = Field(
        default_factory=lambda: [key] if (key := os.environ.get("MULTI_TOKEN_API_KEY")) else [],
        description="Require one of these bearer tokens. Default: $MULTI_TOKEN_API_KEY, or beyond loopback a new one.",
    )
    no_api_key: bool = Field(False, description="Let anyone who reaches --host use the model.")
    media_root: DirectoryPath | None = Field(None, description="Requests may name files inside this folder.")
    allow_media_host: Names = Field([], description="HOST or HOST:PORT that URLs may name, though it is not public.")
    model_max_length: int | None = Field(None, ge=2, description="Tokens in prompt and answer. Default: the context.")
    max_queue: int = Field(48, ge=0, description="Answers that may wait. Past it requests get 429.")
    max_body_mb: float = Field(128, gt=0, description="The largest request.")
    max_items: int = Field(32, ge=0, description="Media items in one request.")
    max_audio_seconds: float = Field(900, gt=0, description="Audio to encode for one request.")

    @model_validator(mode="after")
    def _is_open_or_locked(self) -> Self:
        if self.api_key and self.no_api_key:
            raise ValueError("--no_api_key was given, and so was --api_key or $MULTI_TOKEN_API_KEY. Remove one.")
        return self
