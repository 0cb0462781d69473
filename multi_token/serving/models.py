"""What a served model is for, as /v1/models tells clients and the page."""

from multi_token.inputs.processor import Processor
from multi_token.modalities.base import Modality
from multi_token.projectors.description import DescriptionSettings

_MOST_LABELS = 100


def describe_model(name: str, processor: Processor, created: int) -> dict[str, object]:
    senses = [
        {
            "media_type": modality.media_type,
            **modality.settings.model_dump(include={"name", "placeholder", "data_key"}),
            "question": processor.questions.get(modality.settings.name),
            "labels": _labels(modality),
        }
        for modality in processor.modalities.values()
    ]
    model = {"id": name, "object": "model", "created": created, "owned_by": "multi_token"}
    return {**model, "max_model_len": processor.context, "modalities": senses}


def _labels(modality: Modality) -> list[str] | None:
    """None unless it is a sense from labels."""
    if not isinstance(settings := modality.settings.for_projector(), DescriptionSettings):
        return None
    listed = (getattr(head, "labels", None) or getattr(head, "tags", ()) for head in settings.heads.values())
    return [label for labels in listed for label in labels][:_MOST_LABELS]
