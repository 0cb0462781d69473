"""A modality as a user or a checkpoint asks for it, before its builder has filled in the rest."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from multi_token.settings.augmentation import Augmentation
from multi_token.settings.base import Settings, as_list, path_as_text

EncoderTraining = Annotated[Literal["lora", "full", "none"], BeforeValidator(lambda value: value or "none")]


class ModalitySpec(Settings):
    """Other fields are allowed, since each builder has settings of its own. The builder checks them."""

    model_config = ConfigDict(extra="allow")

    builder: str
    name: str
    encoder: str | None = None
    revision: str | None = None
    # For a run, and not part of the modality.
    train_encoder: EncoderTraining | None = None
    augment: Augmentation | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_after_builder(cls, given: object) -> object:
        if isinstance(given, str):
            return {"builder": given, "name": given}
        if not isinstance(given, dict) or "builder" not in given:
            raise ValueError("each modality needs a builder, such as `builder: image`")
        return {"name": given["builder"], **{key: path_as_text(value) for key, value in given.items()}}

    def given(self) -> dict[str, object]:
        return self.model_dump(exclude_unset=True, exclude={"train_encoder", "augment"})

    def with_encoder(self, encoder: str) -> Self:
        if encoder == self.encoder:
            return self
        return self.parse({**self.model_dump(exclude_unset=True), "encoder": encoder, "revision": None})


Modalities = Annotated[list[ModalitySpec], BeforeValidator(as_list)]
