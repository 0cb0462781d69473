"""Keeps the encoders and projectors here, and has a vLLM server run the language model on their embeddings."""

import base64
import contextlib
import copy
import io
import math
import statistics
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from multi_token.errors import BackendError, BackendTimeoutError, InputError, MultiTokenError, summary
from multi_token.inference.completion import Completion, TokenScore
from multi_token.inference.engine import Engine
from multi_token.inputs.conversation import Turn
from multi_token.model import MultimodalLM
from multi_token.settings.serving import EngineSettings

_SENT_AS_THEY_ARE = {"temperature", "top_k", "min_p", "seed"}
# vLLM has no typical sampling, and its penalties need the prompt's ids, which embeddings do not have.
_UNSUPPORTED = {"typical_p": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_PROBES = ("What is this?", "Describe the weather in one sentence.", "Count from one to five.")
_TOLERANCE = 0.2  # The mean gap between log probabilities, which leaves room for 16-bit arithmetic on both sides.
_CURE = "Run `multi-token export`, and start vLLM on that folder before this server."


class _Logprobs(BaseModel):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]  # By "token_id:N".


class _Choice(BaseModel):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class _Event(BaseModel):
    choices: list[_Choice] = []
    error: object = None


class _EmbeddingsOnly(nn.Module):
    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table = table

    def get_input_embeddings(self) -> nn.Module:
        return self.table


class VllmEngine(Engine):
    """For the server only. Of the language model it keeps just the embedding table."""

    name, follows_grammars = "vllm", False

    def __init__(self, model: MultimodalLM, settings: EngineSettings, *, has_own_weights: bool) -> None:
        super().__init__(model)
        if not str(settings.vllm_url).startswith(("http://", "https://")):
            raise MultiTokenError("--vllm_url must start with http:// or https://.")
        self.url = str(settings.vllm_url).rstrip("/").removesuffix("/v1") + "/v1/completions"
        self.timeout = settings.vllm_timeout
        self._client = httpx.Client(timeout=self.timeout, limits=httpx.Limits(max_keepalive_connections=0))
        if has_own_weights:
            self._check_weights(model)
        model.lm = _EmbeddingsOnly(copy.deepcopy(model.get_input_embeddings()).to("cpu", torch.float32))
        self._relays = ThreadPoolExecutor(settings.max_batch_size, "vllm")

    @torch.no_grad()
    def _check_weights(self, model: MultimodalLM) -> None:
        """vLLM's next-token probabilities must be those of our LM, and nearer to them than to its base's."""
        gaps, gaps_to_base = [], []
        for question in (*_PROBES, *model.processor.questions.values()):
            ids = torch.tensor(
                [model.processor.prompt_builder.question([Turn("user", [question])]).ids], device=model.device
            )
            theirs = self._likeliest_tokens(model.get_input_embeddings()(ids)[0])
            gaps.append(_gap(model, ids, theirs))
            with model.lm.disable_adapter() if model.has_adapter else contextlib.nullcontext():
                gaps_to_base.append(_gap(model, ids, theirs) if model.has_adapter else math.inf)
        if not (statistics.fmean(gaps) <= _TOLERANCE and sum(gaps) <= sum(gaps_to_base)):
            raise MultiTokenError(f"The vLLM server at {self.url} runs other weights than this model's. {_CURE}")

    def _likeliest_tokens(self, embeddings: Tensor) -> dict[int, float]:
        body = {"max_tokens": 1, "temperature": 0, "logprobs": 20, "return_tokens_as_token_ids": True}
        try:
            response = self._client.post(self.url, json={"prompt_embeds": _serialised(embeddings), **body})
            score = _score(
                _Event.model_validate_json(response.raise_for_status().content).choices[0].logprobs, 0, 0, 20
            )
            if not score or not score.alternatives:
                raise ValueError("it gave no logprobs")
        except (httpx.HTTPError, ValueError, IndexError) as error:
            raise MultiTokenError(
                f"The vLLM server at {self.url} did not show which weights it runs ({summary(error)}). {_CURE}"
            ) from error
        return dict(score.alternatives)

    def step(self) -> None:
        completion = self.waiting.popleft()
        try:
            self._relays.submit(self._relay, completion, self._request(completion))
        except Exception as error:
            completion.abort(error)

    def close(self) -> None:
        super().close()
        self._relays.shutdown()
        self._client.close()

    def _request(self, completion: Completion) -> dict[str, object]:
        sampler, prompt = completion.sampler, completion.prompt
        for name, neutral in _UNSUPPORTED.items():
            if getattr(sampler.options, name) != neutral:
                raise InputError(f"{name} is not supported with a vLLM backend.")
        embeddings, _ = self.model.prepare_inputs_labels_for_multimodal(torch.tensor([prompt.ids]), [prompt.spans], 0)
        return {
            "prompt_embeds": _serialised(embeddings[0]),
            "cache_salt": completion.cache_scope or None,
            **sampler.options.model_dump(include=_SENT_AS_THEY_ARE),
            "top_p": max(sampler.options.top_p, 1e-6),
            "max_tokens": completion.budget,
            "stop_token_ids": sorted(completion.stop_ids),
            "logprobs": completion.top_logprobs,
            "logit_bias": sampler.options.logit_bias or None,
            "structured_outputs": {"json": sampler.options.required_schema} if sampler.constraint else None,
            # Ids, so that text and stop strings are handled by the same code as for the built-in engine.
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
        }

    def _relay(self, completion: Completion, body: dict[str, object]) -> None:
        try:
            if not completion.cancelled:
                with self._client.stream("POST", self.url, json=body) as response:
                    _check_status(response)
                    _read_events(completion, response.iter_lines())
            completion.abort(None if completion.cancelled else BackendError("vLLM broke off its answer."))
        except MultiTokenError as error:
            completion.abort(error)
        except httpx.TimeoutException:
            completion.abort(BackendTimeoutError(f"vLLM was silent for {self.timeout:g} seconds."))
        except httpx.HTTPError as error:
            completion.abort(BackendError(f"vLLM cannot be reached: {summary(error)}."))
        except Exception as error:
            completion.abort(BackendError(f"vLLM's answer cannot be read: {summary(error)}"))


def _serialised(embeddings: Tensor) -> str:
    torch.save(embeddings.to("cpu", torch.float32, copy=True), saved := io.BytesIO())
    return base64.b64encode(saved.getvalue()).decode()


def _gap(model: MultimodalLM, ids: Tensor, logprobs: dict[int, float]) -> float:
    ours = model(ids, logits_to_keep=1, use_cache=False).logits[0, -1].float().log_softmax(-1).cpu()
    return statistics.fmean(
        abs(ours[token] - value) if token < len(ours) else math.inf for token, value in logprobs.items()
    )


def _check_status(response: httpx.Response) -> None:
    if response.status_code != 200:
        detail = summary(ValueError(next(response.iter_text(1000), "")))
        kind = InputError if response.status_code == 400 else BackendError
        raise kind(f"vLLM answered {response.status_code}: {detail}")


def _read_events(completion: Completion, lines: Iterable[str]) -> None:
    for line in lines:
        if not line.startswith("data: {"):
            continue
        event = _Event.model_validate_json(line.removeprefix("data: "))
        if event.error:
            raise ValueError(event.error)
        for choice in event.choices:
            for position, token in enumerate(choice.token_ids or ()):
                if not completion.finish_reason:
                    completion.accept(token, _score(choice.logprobs, position, token, completion.top_logprobs))
        if completion.finish_reason or completion.cancelled:
            return


def _score(logprobs: _Logprobs | None, position: int, token: int, count: int | None) -> TokenScore | None:
    if not logprobs or count is None:
        return None
    others = [(int(name.rpartition(":")[2]), value) for name, value in logprobs.top_logprobs[position].items()]
    return TokenScore(token, logprobs.token_logprobs[position], sorted(others, key=lambda pair: -pair[1])[:count])
