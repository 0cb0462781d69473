"""Which checkpoint to load and how, and where to send one."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from multi_token.settings.base import Bits, CommandSettings, Device, Names, Settings

Backend = Literal["torch", "llama.cpp"]
Target = Literal["transformers", "llama.cpp"]


class DeviceSettings(Settings):
    load_bits: Bits | None = Field(None, description="32, 16, 8 or 4. Default: 32 on a CPU, 16 on a GPU.")
    device: Device | None = Field(None, description="cpu, cuda, cuda:N or mps. Default: the best one present.")


class TileSettings(Settings):
    max_tiles: int | None = Field(
        None, ge=1, le=256, description="Cut a large picture into so many tiles, beside an overview."
    )


class _PartSettings(DeviceSettings, TileSettings, CommandSettings):
    model_name_or_path: str | None = Field(None, description="A base model in place of the one the checkpoint names.")
    encoder_name_or_path: str | None = Field(
        None, description="An encoder in place of the one the checkpoint names; for several, MODALITY=ENCODER,..."
    )


class _BackendSettings(Settings):
    backend: Backend = Field("torch", description="What runs the LM: torch, or llama.cpp, whose default is 16 bits.")


class CheckpointSettings(_PartSettings):
    model_lora_path: str = Field(description="The checkpoint: a folder, a hub id or a zoo name.")


class LoadSettings(_BackendSettings, CheckpointSettings):
    pass


class ServedSettings(_BackendSettings, _PartSettings):
    model_lora_path: Names = Field(
        min_length=1, description="A checkpoint, or several on one base: folders, hub ids or zoo names."
    )

    def each(self) -> list[LoadSettings]:
        return [LoadSettings.parse({**self.model_dump(), "model_lora_path": name}) for name in self.model_lora_path]


class ExportSettings(CheckpointSettings):
    output_dir: Path = Field(description="An empty or new folder.")
    format: Literal["lm", "transformers", "gguf"] = Field(
        "lm", description="lm: the merged LM beside our projectors. transformers or gguf: the whole model, for those."
    )
    load_bits: Bits | None = Field(None, description="32 or 16, and for gguf also 8. Default: 32, and for gguf 16.")
    llama_server: str | None = Field(None, description="The program that checks a gguf export. Default: on the PATH.")


class UploadSettings(CommandSettings):
    repo: str = Field(description="The repository, as OWNER/NAME.")
    model_folder: Path = Field(description="The checkpoint's folder.")
    public: bool = Field(False, description="Let anyone read it. Without this, the repository must be private.")
    private: bool | None = Field(None, description="The opposite of --public, and the default.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.public and self.private:
            raise ValueError("Give --public or --private, not both.")
        return self

    @property
    def is_private(self) -> bool:
        return not self.public if self.private is None else self.private
