"""Serves a model."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Unpack, cast

import torch

from multi_token.api.keywords import Name, ServeKeywords
from multi_token.api.model import Model
from multi_token.api.opening import build_for_inference, resolve_checkpoint, with_checkpoint
from multi_token.api.signatures import lists_keywords
from multi_token.errors import MultiTokenError
from multi_token.inference.frontend import EngineFrontend
from multi_token.inference.lora import attach, share_base
from multi_token.loading import hardware
from multi_token.loading.builder import ResolvedModel
from multi_token.loading.language_model import KernelError
from multi_token.serving.server import Server, listen, with_key_if_reachable
from multi_token.serving.service import Service
from multi_token.settings.base import parse_all
from multi_token.settings.loading import LoadSettings, ServedSettings
from multi_token.settings.sampling import SamplingOptions
from multi_token.settings.serving import ServerSettings

_SERVED: weakref.WeakKeyDictionary[Server, Model] = weakref.WeakKeyDictionary()


@lists_keywords
def serve(
    model: Model | Name | Sequence[Name],
    *,
    block: bool = True,
    on_ready: Callable[[Server], None] | None = None,
    **flags: Unpack[ServeKeywords],
) -> Server:
    """Serves the web page, /generate and OpenAI's protocol. The server has a `url` and a `stop()`.

    Args:
        model: From `create` or `load`, or a checkpoint, or a list of checkpoints on one base.
        block: Return only after Ctrl-C or SIGTERM. With False, serve from another thread and return at once.
        on_ready: Called with the server once it listens.
        **flags: Any flag of `multi-token serve`, such as `port`.

    Example:
        with multi_token.serve(model, block=False, port=0) as server:
            print(server.url)
    """
    sources: Sequence[Model | LoadSettings]
    others = dict(flags)
    if isinstance(model, Model):
        sources = [model]
    elif isinstance(model, list | tuple):
        sources = ServedSettings.take(others := {**flags, "model_lora_path": list(model)}).each()
    else:
        sources = ServedSettings.take(others := with_checkpoint(cast(Name, model), flags)).each()
    settings, defaults = parse_all(others, ServerSettings, SamplingOptions)
    listen(settings).close()  # A port that is taken should not come to light after a long load.
    settings = with_key_if_reachable(settings)
    if len(sources) > 1:
        frontends = _on_one_base(cast(list[LoadSettings], sources), settings)
    else:  # A model that is loaded here has no other owner, so the weights that the engine replaces are freed.
        frontends = {
            _name_of(sources[0]): EngineFrontend(_to_serve(sources[0], settings), settings, settings.model_max_length)
        }
    server = Server(Service(frontends, settings, defaults))
    if isinstance(model, Model):
        _SERVED[server] = model
    if block:
        server.run(on_ready)
    else:
        threading.Thread(target=server.run, args=(on_ready,), name="engine", daemon=True).start()
    return server


def is_served(model: Model) -> bool:
    return any(served is model and not server.stopped.is_set() for server, served in _SERVED.items())


def _name_of(source: Model | LoadSettings) -> str:
    name = source.base_name if isinstance(source, Model) else source.model_lora_path
    return Path(name).resolve().name if Path(name).exists() else name


def _on_one_base(sources: list[LoadSettings], settings: ServerSettings) -> dict[str, EngineFrontend]:
    names = [_name_of(source) for source in sources]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise MultiTokenError(f"Two checkpoints are called {repeated[0]}. Rename one's folder.")
    if settings.vllm_url or sources[0].backend != "torch":
        raise MultiTokenError("Only our own engine serves several checkpoints. Remove --vllm_url and --backend.")
    shared = share_base(dict(zip(names, map(resolve_checkpoint, sources), strict=True)))
    model = _for_an_engine(shared.base, sources[0], settings)
    attach(model.lm, shared.adapters)
    base = EngineFrontend(model, settings, settings.model_max_length)
    return {
        name: base.for_checkpoint(
            name, {modality: projector.to(model.device) for modality, projector in projectors.items()}, processor
        )
        for name, (projectors, processor) in shared.modalities.items()
    }


def _for_an_engine(resolved: ResolvedModel, source: LoadSettings, settings: ServerSettings) -> Model:
    if (source.load_bits or 32) == 32 and not settings.plain:
        with contextlib.suppress(KernelError):
            return build_for_inference(resolved, source, packed=True)
    return build_for_inference(resolved, source)


def _to_serve(source: Model | LoadSettings, settings: ServerSettings) -> Model:
    in_llama_cpp = source.precision.storage == "gguf" if isinstance(source, Model) else source.backend == "llama.cpp"
    if in_llama_cpp and (settings.plain or settings.vllm_url):
        raise MultiTokenError("--backend llama.cpp, --plain and --vllm_url each choose an engine. Give one.")
    if isinstance(source, Model):
        return source
    if not settings.vllm_url:
        return _for_an_engine(resolve_checkpoint(source), source, settings)
    if source.load_bits:
        raise MultiTokenError("With --vllm_url the precision is vLLM's to set. Remove --load_bits.")
    resolved = resolve_checkpoint(source)
    return Model.build(resolved, hardware.as_published(resolved.config.dtype), torch.device("cpu"))
