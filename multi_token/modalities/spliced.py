"""The sense of a finished transformers model that only splices its tower's output into a causal LM.

The model's own processor and `forward` run as far as the language model, so the features are already embeddings.
"""

import itertools
import json
from typing import ClassVar, NoReturn

import torch
from torch import Tensor, nn
from transformers import AutoModelForMultimodalLM, AutoProcessor, BatchFeature, PreTrainedModel

from multi_token.errors import TooLargeError
from multi_token.media.audio import decode_audio
from multi_token.media.image import decode_image
from multi_token.modalities.base import MediaType, ModalitySettings
from multi_token.modalities.segments import FeatureRows, Markup, Segment
from multi_token.modalities.towers import EncoderModality


def language_model_path(model: PreTrainedModel) -> str:
    """The outermost part that has the text configuration."""
    text_config = model.config.get_text_config()
    parts = (name for name, part in model.named_modules() if type(getattr(part, "config", None)) is type(text_config))
    return min(parts, key=lambda name: name.count("."))


class _Reached(Exception):
    def __init__(self, embeddings: Tensor) -> None:
        self.embeddings = embeddings


class _NoLanguageModel(nn.Module):
    """Ends the forward pass where the language model would begin."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def get_input_embeddings(self) -> object:
        return lambda ids: torch.zeros(*ids.shape, self.width, device=ids.device)

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> NoReturn:
        raise _Reached(inputs_embeds)


class Spliced(EncoderModality[dict[str, Tensor]]):
    processor_argument: ClassVar[str]

    def __init__(self, settings: ModalitySettings, device: torch.device) -> None:
        super().__init__(settings, device)
        self.processor = self.load_part(AutoProcessor, "its processor")
        self.token_id = self.processor.tokenizer.convert_tokens_to_ids(settings.template_token)
        if self.media_type == "audio":
            self.sampling_rate = self.processor.feature_extractor.sampling_rate
        self.encoder = self.load_chosen(AutoModelForMultimodalLM, self._without_language_model)

    def _without_language_model(self, model: PreTrainedModel) -> str:
        self.feature_size = model.config.get_text_config().hidden_size
        model.set_submodule(language_model_path(model), _NoLanguageModel(self.feature_size))
        model.lm_head = None
        return ""

    def process(self, text: str, content: object) -> BatchFeature:
        media: dict[str, object] = {
            self.processor_argument: [decode_image(content) if self.media_type == "image" else super().decode(content)]
        }
        if self.media_type == "audio":
            media["sampling_rate"] = self.sampling_rate
        return self.processor(text=[text], **media, add_special_tokens=False, return_tensors="pt")

    def decode(self, content: object) -> dict[str, Tensor]:
        return dict(self.process(str(self.settings.template_token), content))

    def count_rows(self, item: dict[str, Tensor]) -> int:
        return int((item["input_ids"] == self.token_id).sum())

    def note(self, item: dict[str, Tensor]) -> str:
        """What the processor wrote for the item: a count for each run of features, and the texts between."""
        decode = self.processor.tokenizer.backend_tokenizer.decode
        runs = itertools.groupby(item["input_ids"][0].tolist(), lambda token: token == self.token_id)
        return json.dumps([len(list(ids)) if is_media else decode(list(ids), False) for is_media, ids in runs])

    def lay_out(self, rows: int, note: str | None) -> list[Segment]:
        segments: list[Segment] = []
        first = 0
        for run in json.loads(str(note)):
            segments.append(Markup(run) if isinstance(run, str) else FeatureRows(first, first := first + run))
        return segments

    def encode(self, items: list[dict[str, Tensor]]) -> list[Tensor]:
        return [self._encode(item) for item in items]

    def _encode(self, item: dict[str, Tensor]) -> Tensor:
        try:
            self.encoder(
                **{name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in item.items()}
            )
        except _Reached as reached:
            return reached.embeddings[item["input_ids"] == self.token_id]
        raise ValueError("the model never called its language model")


class SplicedImage(Spliced):
    defaults = {"placeholder": "<image>", "data_key": "images"}
    media_type: ClassVar[MediaType] = "image"
    processor_argument = "images"


class SplicedAudio(Spliced):
    defaults = {"placeholder": "<speech>", "data_key": "speech_audios"}
    media_type: ClassVar[MediaType] = "audio"
    processor_argument = "audio"

    def decode(self, content: object) -> dict[str, Tensor]:
        """Some processors cut a long clip with no word, which shows in that its last second adds no token."""
        samples = decode_audio(content, self.sampling_rate)
        item = super().decode((samples, self.sampling_rate))
        if len(samples) > getattr(self.processor.feature_extractor, "n_samples", len(samples)) + self.sampling_rate:
            shorter = super().decode((samples[: -self.sampling_rate], self.sampling_rate))
            if self.count_rows(shorter) == self.count_rows(item):
                raise TooLargeError(
                    f"it lasts {len(samples) / self.sampling_rate:.0f} seconds, and this model would not hear its end"
                )
        return item
