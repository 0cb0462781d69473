"""The one path from a conversation to a prompt, shared by training, the Python calls and the server."""

import copy
import hashlib
import logging
import math
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import date
from typing import Protocol, Self

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from multi_token import compat
from multi_token.errors import (
    ContextLengthError,
    InputError,
    MultiTokenError,
    OutOfMemoryError,
    is_out_of_memory,
    summary,
)
from multi_token.inputs.conversation import Conversation, Item, Turn, asked_text, items_of, with_items
from multi_token.inputs.dialect import switch_thinking_on, with_date
from multi_token.inputs.feature_cache import KnownLengths
from multi_token.inputs.prompt import AnswerForm, Media, Prompt, Span, with_features
from multi_token.inputs.rendering import LaidOut
from multi_token.inputs.template import PromptBuilder
from multi_token.media import limits
from multi_token.media.source import Access, content_hash, describe
from multi_token.modalities.base import Modality, own_code_digest
from multi_token.modalities.encoder import Encoder
from multi_token.modalities.native import Native
from multi_token.modalities.segments import Description, FeatureRows, Segment
from multi_token.projectors.description import UNFAMILIAR, DescriptionProjector, question_key

Change = Callable[[Modality, object], object]  # Gives other content for an item, as augmentation does.
_UNLIMITED = nullcontext()
logger = logging.getLogger(__name__)
Encoded = tuple[Tensor, str | None]  # An item's features, and its note if it has one.
_ITEMS_A_BATCH = 16


class FeatureStore(Protocol):
    def get(self, key: str) -> Encoded | None: ...

    def put(self, key: str, features: Tensor, note: str | None) -> None: ...


class Processor:
    """`read` fetches and decodes, `build` makes the prompt, and `encode` runs the encoders with no gradients.

    The first two need no weights, except where only its encoder can tell an item's length or transcript.
    """

    def __init__(
        self, prompt_builder: PromptBuilder, modalities: Mapping[str, Modality], context: int, vocabulary: int
    ) -> None:
        self.prompt_builder, self.context, self.vocabulary = prompt_builder, context, vocabulary
        self.encoders = {name: Encoder(modality) for name, modality in modalities.items()}
        for name, modality in modalities.items():
            if modality.encoder_of:
                self.encoders[name].share(self.encoders[modality.encoder_of])
        self.fingerprints = {name: modality.fingerprint() + own_code_digest() for name, modality in modalities.items()}
        self.uncached = frozenset(name for name, modality in modalities.items() if not modality.worth_caching)
        self.questions: Mapping[str, str] = {}  # For a modality, what training asked about most of its items.
        self.answer_form: AnswerForm | None = None
        # The model fills this in, for every copy. Until then, rows can be checked but no item is recognised.
        self.recognisers: dict[str, DescriptionProjector] = {}
        self.aligning: frozenset[str] = frozenset()  # Modalities whose training prompts need no recognition.

    @property
    def modalities(self) -> dict[str, Modality]:
        return {name: encoder.modality for name, encoder in self.encoders.items()}

    def use_projectors(self, projectors: Mapping[str, nn.Module]) -> None:
        self.recognisers.update(
            {name: projector for name, projector in projectors.items() if isinstance(projector, DescriptionProjector)}
        )

    def with_context(self, limit: int | None) -> Self:
        """A copy that takes no more tokens than `limit`."""
        limited = copy.copy(self)
        limited.context = min(limit or self.context, self.context)
        return limited

    def with_questions(self, questions: Mapping[str, str]) -> Self:
        asking = copy.copy(self)
        asking.questions = {**self.questions, **questions}
        return asking

    def with_answer_form(self, form: AnswerForm | None) -> Self:
        answering = copy.copy(self)
        answering.answer_form = form or self.answer_form
        return answering

    def with_settings(self, name: str, changes: Mapping[str, object]) -> Self:
        """A copy in which one modality has another pooling or projector."""
        changed = copy.copy(self)
        encoder = compat.shallow_copy(self.encoders[name])
        encoder.modality = modality = encoder.modality.with_settings(changes)
        if modality.networks() != self.modalities[name].networks():
            encoder.checksum = encoder.present_checksum()
        changed.encoders = {**self.encoders, name: encoder}
        changed.recognisers = {other: projector for other, projector in self.recognisers.items() if other != name}
        changed.fingerprints = {**self.fingerprints, name: modality.fingerprint() + own_code_digest()}
        changed.prompt_builder = copy.copy(self.prompt_builder)
        changed.prompt_builder.modalities = {**self.prompt_builder.modalities, name: modality.settings}
        return changed

    def while_aligning(self, names: Collection[str]) -> Self:
        aligning = copy.copy(self)
        aligning.aligning = frozenset(names)
        return aligning

    def with_thinking(self) -> Self:
        """A copy whose chat template cues the model to reason."""
        return self._with_tokenizer(switch_thinking_on(copy.deepcopy(self.prompt_builder.tokenizer)))

    def with_template_variables(self, variables: Mapping[str, JsonValue]) -> Self:
        changed = copy.copy(self)
        changed.prompt_builder = copy.copy(self.prompt_builder)
        changed.prompt_builder.renderer = self.prompt_builder.renderer.with_variables(variables)
        return changed

    def on_day(self, day: date) -> Self:
        """A copy whose chat template always prints this date, if it prints one."""
        template = self.prompt_builder.tokenizer.get_chat_template()
        if (dated := with_date(template, day)) == template:
            return self
        tokenizer = copy.deepcopy(self.prompt_builder.tokenizer)
        tokenizer.chat_template = dated
        return self._with_tokenizer(tokenizer)

    def _with_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> Self:
        changed = copy.copy(self)
        changed.prompt_builder = PromptBuilder(tokenizer, self.prompt_builder.modalities, self.prompt_builder.stop_ids)
        changed.prompt_builder.renderer.closes_reasoning = self.prompt_builder.renderer.closes_reasoning
        return changed

    def salted(self, salt: str, names: Collection[str]) -> Self:
        """A copy in which these modalities' items have keys of their own in every cache."""
        salted = copy.copy(self)
        salted.fingerprints = {
            name: fingerprint + salt * (name in names) for name, fingerprint in self.fingerprints.items()
        }
        return salted

    def for_new_run(self) -> Self:
        """A copy that uses no earlier features of a plugin, unless it says by `fingerprint` what they depend on."""
        fresh = copy.copy(self)
        for name, modality in self.modalities.items():
            if not modality.is_built_in():
                salt = modality.fingerprint() if modality.has_lasting_features() else uuid.uuid4().hex
                fresh = fresh.salted(salt, [name])
        return fresh

    def for_disk_cache(self, *, changing: Collection[str] = ()) -> Self:
        """A copy whose keys cover its encoders' precision and learning. Those `changing` are not cached."""
        keyed = self.for_new_run()
        learned = {
            name: encoder.holder.present_checksum() if encoder.holder.tuning else ""
            for name, encoder in self.encoders.items()
        }
        halved = {
            name: "" if encoder.dtype == torch.float32 else str(encoder.dtype)
            for name, encoder in self.encoders.items()
        }
        keyed.fingerprints = {
            name: fingerprint + learned[name] + halved[name] for name, fingerprint in keyed.fingerprints.items()
        }
        keyed.uncached = self.uncached | {
            name for name, modality in self.modalities.items() if (modality.encoder_of or name) in changing
        }
        return keyed

    def without_weights(self) -> Self:
        """A copy for a loader's workers, which can `read` and `build`."""
        light = copy.copy(self)
        light.encoders = {
            name: Encoder(modality if name in self.recognisers.keys() - self.aligning else modality.without_weights())
            for name, modality in self.modalities.items()
        }
        for name, encoder in self.encoders.items():
            light.encoders[name].tuning = encoder.holder.tuning
        return light

    def prepare(self, turns: Conversation, access: Access, store: FeatureStore | None = None) -> Prompt:
        return self.build(self.read(turns, access, store), store)

    def read(
        self,
        turns: Conversation,
        access: Access,
        store: FeatureStore | None = None,
        *,
        max_seconds: float = math.inf,
        decoding: AbstractContextManager[object] = _UNLIMITED,
        change: Change | None = None,
        lengths: KnownLengths | None = None,
    ) -> list[Turn[Media]]:
        """An item whose features are in `store` is not decoded. `decoding` is held while one is.

        Nor is one that is in `lengths`, whose prompt can then be checked but not run.
        """
        found: dict[Item, list[Media]] = {}
        positions, seconds = 0, 0.0
        counts = Counter(item.modality for item in items_of(turns))
        for item in items_of(turns):
            try:
                with limits.audio_within(max_seconds):
                    found[item] = list(
                        self._read_item(item, counts[item.modality], access, store, decoding, change, lengths)
                    )
                for media in found[item]:
                    modality = self.modalities[media["modality"]]
                    if modality.media_type == "audio" and isinstance(media["inputs"], np.ndarray):
                        seconds += len(media["inputs"]) / modality.sampling_rate
                        limits.enforce(seconds, max_seconds, "seconds of audio, with the clips before it")
                    positions += _token_count(modality, media)
            except Exception as error:
                raise blame(item.field + describe(item.given), item.modality, error) from error
            if positions > self.context:  # Before more is decoded, or anything encoded.
                raise ContextLengthError(
                    f"The media alone take {positions} tokens or more, and the context holds {self.context}."
                )

        def read_part(part: str | Item) -> Sequence[str | Media]:
            return [part] if isinstance(part, str) else found[part]

        return [turn.with_parts([piece for part in turn.parts for piece in read_part(part)]) for turn in turns]

    def build(self, turns: list[Turn[Media]], store: FeatureStore | None = None) -> Prompt:
        """With the generation prompt, or, if it ends in an answer, as the last of its `training_prompts`."""
        if turns[-1].is_learned:
            return self.training_prompts(turns, store)[-1]
        prompt = self._checked(self.prompt_builder.question(self._laid_out(turns, store, self.recognisers.keys())))
        form = self.answer_form
        if form and items_of(turns[-1:]) and question_key(asked_text(turns[-1:])) in ("", *form.questions):
            return replace(prompt, schema=form.schema)
        return prompt

    def training_prompts(self, turns: list[Turn[Media]], store: FeatureStore | None = None) -> list[Prompt]:
        return [
            self._checked(prompt)
            for prompt in self.prompt_builder.training_prompts(
                self._laid_out(turns, store, self.recognisers.keys() - self.aligning), self.context
            )
        ]

    @torch.no_grad()
    def encode(
        self, prompts: Sequence[Prompt], store: FeatureStore | None = None, *, frozen_only: bool = False
    ) -> list[Prompt]:
        """The same prompts, with features in place of their encoders' inputs. `forward` encodes any that are left."""
        encoders = {name: encoder for name, encoder in self.encoders.items() if not (frozen_only and encoder.learns)}
        items = [span["media"] for prompt in prompts for span in prompt.spans]
        features = features_by_key(encode_media(encoders, items, store))
        return [prompt.with_features(features) for prompt in prompts]

    def trial_spans(self) -> list[Span]:
        """For a native model, a made-up item within the first 5 tokens, so that a check sees what media change."""
        for name, modality in self.modalities.items():
            if not isinstance(modality, Native) or modality.settings.projector != "native":
                continue
            features = modality.trial_features
            media = Media(
                modality=name,
                digest="",
                key=name,
                cacheable=False,
                place="trial",
                num_features=len(features),
                inputs=None,
                features=features,
                note=None,
            )
            return [Span(start=1, length=len(features), media=media, first_row=0, last_row=len(features))]
        return []

    def _read_item(
        self,
        item: Item,
        company: int,
        access: Access,
        store: FeatureStore | None,
        decoding: AbstractContextManager[object],
        change: Change | None,
        lengths: KnownLengths | None,
    ) -> Iterator[Media]:
        first = self.modalities[item.modality]
        content = first.read(item.given, replace(access, root=item.root) if item.root else access)
        for name in (item.modality, *first.companions(content)):
            modality = self.modalities[name].among(company)
            fingerprint = self.fingerprints[name] + ("" if modality is self.modalities[name] else " among others")
            changed = change(modality, content) if change else content
            digest = content_hash(changed)
            media = Media(
                modality=name,
                digest=digest,
                key=hashlib.sha256((fingerprint + digest).encode()).hexdigest(),
                cacheable=name not in self.uncached and changed is content,
                place=item.field + describe(item.given),
                num_features=None,
                inputs=None,
                features=None,
                note=None,
            )
            needs_features = modality.transcribes or name in self.recognisers.keys() - self.aligning
            is_remembered = lengths is not None and modality.worth_caching and not needs_features
            if lengths and is_remembered and (known := lengths.get(media["key"])):
                yield {**media, "num_features": known[0], "note": known[1]}
                continue
            if store and media["cacheable"] and (stored := store.get(media["key"])):
                media = finished(media, stored)
            else:
                with decoding:
                    if modality.exceeds(changed, self.context):
                        raise ContextLengthError(
                            f"it takes more tokens than the context holds, which is {self.context}"
                        )
                    inputs = modality.decode(changed)
                media = {
                    **media,
                    "inputs": inputs,
                    "num_features": modality.count_rows(inputs),
                    "note": modality.note(inputs),
                }
            if lengths and is_remembered and media["num_features"]:
                lengths.seen[media["key"]] = media["num_features"], media["note"]
            yield media

    def _laid_out(
        self, turns: list[Turn[Media]], store: FeatureStore | None, recognised: Collection[str]
    ) -> list[Turn[LaidOut]]:
        with torch.no_grad():
            items = encode_media({name: self.encoders[name] for name in recognised}, items_of(turns), store)
        for index, item in enumerate(items):
            if item["modality"] in recognised and (features := item["features"]) is not None:
                items[index] = {**item, "recognition": self.recognisers[item["modality"]].recognise(features)}
        items = self._with_lengths(items, store)
        capitals = ("upper", "answer") if turns[-1].is_learned and turns[-1].is_in_capitals else ("upper",)
        for index, item in enumerate(items):
            if getattr(self.modalities[item["modality"]].settings, "transcript_case", None) in capitals:
                items[index] = {**item, "note": str(item["note"]).upper()}
        return with_items(turns, (LaidOut(item, _layout(self.modalities[item["modality"]], item)) for item in items))

    def _with_lengths(self, items: list[Media], store: FeatureStore | None) -> list[Media]:
        unknown = [
            item for item in items if item["num_features"] is None or self.modalities[item["modality"]].transcribes
        ]
        for name, encoder in self.encoders.items():
            with torch.no_grad():  # A learning encoder's counter has older weights, whose features must not be kept.
                unknown = encode_media({name: encoder.counter}, unknown, None if encoder.learns else store)
        by_key = {item["key"]: item for item in unknown}
        known: list[Media] = []
        for item in items:
            done = by_key.get(item["key"], item)
            may_learn = (
                self.encoders[item["modality"]].holder.tuning and item["features"] is None
            )  # Then it keeps its inputs.
            known.append({**item, "num_features": done["num_features"]} if may_learn else done)
        return known

    def _checked(self, prompt: Prompt) -> Prompt:
        if (largest := max(prompt.ids, default=0)) >= self.vocabulary:
            token = self.prompt_builder.tokenizer.convert_ids_to_tokens(largest)
            raise InputError(
                f"The token {token} has id {largest}, but the model has only {self.vocabulary} embeddings. "
                "Resize the base model's embeddings to fit its tokenizer."
            )
        return prompt


def _layout(modality: Modality, media: Media) -> list[Segment]:
    if modality.settings.projector == "description":
        return [Description(media["recognition"].description if "recognition" in media else UNFAMILIAR)]
    return modality.lay_out(media["num_features"] or 0, media["note"])


def _token_count(modality: Modality, media: Media) -> int:
    """Of its features, as far as that is known before it is encoded."""
    segments = _layout(modality, media) if media["num_features"] else []
    return sum(
        modality.settings.token_count(segment.stop - segment.start)
        for segment in segments
        if isinstance(segment, FeatureRows)
    )


def encode_media(
    encoders: Mapping[str, Encoder], items: Sequence[Media], store: FeatureStore | None = None
) -> list[Media]:
    """The same items, each with its features if its encoder is among these."""
    encoded: dict[str, Encoded] = {}
    for name, encoder in encoders.items():
        waiting = {item["key"]: item for item in items if item["modality"] == name and item["features"] is None}
        encoded |= _encode_distinct(encoder, waiting.values(), store)
    return [finished(item, encoded[item["key"]]) if item["key"] in encoded else item for item in items]


def features_by_key(items: Iterable[Media]) -> dict[str, Tensor]:
    return {item["key"]: item["features"] for item in items if item["features"] is not None}


def finished(item: Media, encoded: Encoded) -> Media:
    return {**with_features(item, encoded[0]), "note": encoded[1]}


def blame(place: str, modality: str, error: Exception) -> MultiTokenError:
    """Whatever a modality raised for an item, as an error that names the item."""
    if is_out_of_memory(error):
        return OutOfMemoryError(f"Memory ran out while the modality {modality} was working on {place}.")
    if isinstance(error, InputError):
        return type(error)(f"{place}: {error}.")
    logger.debug("The modality %s raised.", modality, exc_info=error)
    return InputError(f"{place}: the modality {modality} failed on it with {type(error).__name__}: {summary(error)}.")


def _encode_distinct(encoder: Encoder, items: Iterable[Media], store: FeatureStore | None) -> dict[str, Encoded]:
    encoded, missing = {}, []
    for item in items:
        if store and item["cacheable"] and (stored := store.get(item["key"])):
            encoded[item["key"]] = stored
        else:
            missing.append(item)
    for start in range(0, len(missing), _ITEMS_A_BATCH):
        batch = missing[start : start + _ITEMS_A_BATCH]
        for item, output in zip(batch, _encode_batch(encoder, batch), strict=True):
            _check(item, output[0], encoder.modality.feature_size)
            encoded[item["key"]] = output
            if store and item["cacheable"]:
                store.put(item["key"], *output)
    return encoded


def _encode_batch(encoder: Encoder, batch: list[Media]) -> list[Encoded]:
    try:
        return encoder([item["inputs"] for item in batch])
    except Exception as error:
        if type(error) is MultiTokenError:  # Not the item's fault.
            raise
        if len(batch) == 1:
            raise blame(batch[0]["place"], batch[0]["modality"], error) from error
    return [_encode_batch(encoder, [item])[0] for item in batch]  # Finds the item at fault.


def _check(item: Media, features: Tensor, feature_size: int) -> None:
    expected = (item["num_features"] or max(len(features), 1), feature_size)
    if features.shape != expected:
        raise MultiTokenError(
            f"The modality {item['modality']} gave features of shape {tuple(features.shape)}, "
            f"but its count_rows and feature_size promise {expected}."
        )
    if not features.isfinite().all():
        raise InputError(f"{item['place']}: the encoder's features for it are not finite.")
