"""What it takes to resume a run that an earlier release left unfinished."""

import copy
import filecmp
import hashlib
import inspect
import logging
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue, TypeAdapter

from multi_token.checkpoints.manifest import (
    CARD,
    ENCODERS,
    LOSS_PLOT,
    MANIFEST,
    TRAINER_STATE,
    WEIGHTS_FOLDER,
    read_manifest,
)
from multi_token.digests import digest
from multi_token.inputs.prompt import Prompt, Span
from multi_token.loading.builder import ResolvedModel
from multi_token.loading.description import ModelDescription
from multi_token.modalities.base import Modality
from multi_token.projectors import ProjectorSettings
from multi_token.settings.text import read_json_object
from multi_token.training.data import Defaults, RunData
from multi_token.training.sampling import CheckedRows

logger = logging.getLogger(__name__)
Values = dict[str, JsonValue]
_MODEL = TypeAdapter(tuple[str, str | None, list[Values], JsonValue])


def defaults_of(saved: Mapping[str, object]) -> Defaults:
    """A default that a run's settings do not name is newer than the run, which goes on without it."""
    older = Defaults(
        fits_labels=bool(saved.get("fits_labels")),
        learns_end_token=False,
        follows_reasoning=False,
        native_models=False,
        chooses_objective=False,
        reads_exactly=False,
        checks_lazily=False,
        day=None,
        objective_flags={"dpo_sft_weight": 0.0},
    )
    stored = saved.get("defaults")
    return (
        replace(older, **{key: stored[key] for key in vars(older) if key in stored})
        if isinstance(stored, dict)
        else older
    )


def in_present_terms(saved: Mapping[str, JsonValue]) -> Values:
    """A run's stored settings, with those that its release did not record."""
    implied: Values = {
        "objective": "distill" if saved.get("distill") else "dpo" if saved.get("dpo_beta") else "sft",
        "validation_fraction": 0,
        "validation_group": None,
        "dpo_sft_weight": 0,
        "lora_target_modules": [],
        "use_dora": False,
        "use_rslora": False,
    }
    return {**implied, **saved}


def objective_state(checkpoint: Path) -> Values:
    """Release 0.2 kept DPO's reference scores in a file of their own."""
    file = checkpoint / "reference_margins.json"
    return {"reference": read_json_object(file)} if file.exists() else {}


def damage_without_hashes(checkpoint: Path, saved: Values) -> str | None:
    """Release 0.1 recorded none for these files, but torch's archives hold checksums of their own."""
    read_json_object(checkpoint / "trainer_state.json")
    ranks = int(str(saved["world_size"]))
    needed = ["rng_state.pth"] if ranks == 1 else [f"rng_state_{rank}.pth" for rank in range(ranks)]
    if any(checkpoint.glob("optimizer_*.pt")):  # FSDP
        needed += [f"optimizer_{rank}.pt" for rank in range(ranks)]
    elif not any(checkpoint.glob("global_step*")):  # DeepSpeed keeps its own in there.
        needed += ["optimizer.pt", "scheduler.pt"]
    for file in [*(checkpoint / name for name in needed), *checkpoint.glob("global_step*/*.pt")]:
        try:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip():
                    return f"{file.name} is changed"
        except zipfile.BadZipFile:
            return f"{file.name} is cut or changed"
    return None


def half_moved_files(folder: Path, saves: list[Path]) -> list[str]:
    """Up to release 0.2, a kill could leave a run's finished model without its manifest. Its files equal a save's."""
    copies = [
        name
        for name in [*(path.name for path in folder.iterdir()), f"{WEIGHTS_FOLDER}/config.json"]
        if (folder / name).is_file()
        and any((save / name).is_file() and filecmp.cmp(folder / name, save / name, shallow=False) for save in saves)
    ]
    return [*copies, CARD, LOSS_PLOT, TRAINER_STATE, WEIGHTS_FOLDER] if copies else []


def as_begun(description: ModelDescription, defaults: Defaults, save: Path) -> ModelDescription:
    """The model that a stored run started from."""
    if not defaults.follows_reasoning and description.prompt_style == "template":
        description = replace(description, prompt_style="unclosed")
    if not defaults.reads_exactly:
        specs = [
            spec.model_copy(update={"media_version": 1}) if spec.name in description.untrained else spec
            for spec in description.modalities
        ]
        description = replace(description, modalities=tuple(specs))
    return _taken_apart(description, save) if description.is_import and not defaults.native_models else description


def _taken_apart(description: ModelDescription, save: Path) -> ModelDescription:
    """Up to release 0.2 a native model was split into an encoder, a projector and an LM, or was only an LM."""
    asked, specs, from_base = {spec.name: spec for spec in description.modalities}, [], set()
    for spec in read_manifest(save / MANIFEST).modalities:
        if spec.name in asked and spec.name not in description.native:
            specs.append(asked[spec.name])
            continue
        spec = spec.model_copy(update={"media_version": 1})
        requests = asked[spec.name].model_fields_set & {"train_encoder", "augment"} if spec.name in asked else ()
        specs.append(spec.model_copy(update={name: getattr(asked[spec.name], name) for name in requests}))
        if spec.given().get("template_part"):
            from_base.add(spec.name)
            specs[-1] = specs[-1].model_copy(update={"encoder": description.base.name})
    return replace(
        description,
        base=description.base.model_copy(update={"native": False}),
        modalities=tuple(specs),
        base_projectors=frozenset(from_base),
        untrained=frozenset(spec.name for spec in specs) - from_base,
        chat_template=(save / "chat_template.jinja").read_text(encoding="utf-8"),
        is_import=False,
    )


def has_same_modalities(checkpoint: Path, resolved: ResolvedModel) -> bool:
    """For a run of release 0.2 with a plugin, whose digest came from walking its code. Compares their settings."""
    stored = read_manifest(checkpoint / MANIFEST).modalities
    modalities = resolved.processor.modalities.values()
    checksums = read_json_object(checkpoint / ENCODERS)
    return len(stored) == len(modalities) and all(
        all(
            modality.settings.model_dump(mode="json").get(key) == value
            for key, value in spec.given().items()
            if key != "encoder"
        )
        and checksums.get(spec.name) in (None, resolved.processor.encoders[modality.settings.name].checksum)
        for spec, modality in zip(stored, modalities, strict=True)
    )


def difference_from_0_1(
    saved: Mapping[str, object], resolved: ResolvedModel, data: RunData, *, insisting: bool
) -> str | None:
    """Release 0.1 knew files by their paths and times."""
    base, revision, settings, template = _MODEL.validate_python(saved["model"])
    modalities = list(resolved.processor.modalities.values())
    present = resolved.description.base
    if template != resolved.processor.prompt_builder.tokenizer.chat_template or len(settings) != len(modalities):
        return "`model` has changed"
    places = [(base, present.name), (revision, present.revision)]
    for values, modality in zip(settings, modalities, strict=True):
        now = modality.settings.model_dump(mode="json")
        if any(now.get(name) != value for name, value in values.items() if name != "encoder"):
            return "`model` has changed"
        places.append((str(values["encoder"]), str(now["encoder"])))
    if data.augmentations:
        return "`augment` has changed"
    if insisting:
        return None
    vouch = "(if it has only been moved or touched, name the checkpoint with --resume_from_checkpoint)"
    if any(Path(str(then)).resolve() != Path(str(now)).resolve() for then, now in places):
        return f"`model` has changed {vouch}"
    if not isinstance(data.training, CheckedRows):
        return None if saved["datasets"] == data.names else f"`datasets` has changed {vouch}"
    if any(map(_inherits_encode, modalities)):
        logger.warning("This run is from release 0.1 and extends a built-in modality, so its rows cannot be compared.")
        return None
    fingerprints = {
        str(values["name"]): _fingerprint(modality, values)
        for values, modality in zip(settings, modalities, strict=True)
    }
    is_same = saved["rows"] == rows_digest(data.training, fingerprints)
    return None if is_same else f"`rows` has changed, or an encoder {vouch}"


def rows_digest(rows: CheckedRows, fingerprints: Mapping[str, str]) -> str:
    digests, start = [], 0
    for size in rows.sizes:
        chain = ""
        for index in range(start, start + size):
            chain = digest((chain, _with_old_keys(rows[index].prompt, fingerprints).content_keys()))
        digests.append(chain)
        start += size
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _with_old_keys(prompt: Prompt, fingerprints: Mapping[str, str]) -> Prompt:
    spans: list[Span] = []
    for span in prompt.spans:
        media = span["media"]
        key = hashlib.sha256((fingerprints[media["modality"]] + media["digest"]).encode()).hexdigest()
        spans.append({**span, "media": {**media, "key": key}})
    return replace(prompt, spans=spans)


def _encode_file(modality: Modality) -> Path:
    return Path(inspect.unwrap(type(modality).encode).__code__.co_filename)


def _inherits_encode(modality: Modality) -> bool:
    """Its fingerprint then covered a source file of that release."""
    return not modality.is_built_in() and _encode_file(modality).is_relative_to(Path(__file__).parents[1])


def _fingerprint(modality: Modality, saved: Values) -> str:
    unused = {*ProjectorSettings.model_fields, "name", "placeholder", "data_key"}
    values = {**modality.settings.model_dump(include=set(saved) - unused), "encoder": saved["encoder"]}
    pooled = saved["tokens"] if saved["pooling"] == "adaptive" else None
    stamp = ""
    folder = Path(str(saved["encoder"]))
    source = _encode_file(modality)
    if saved["encoder"] and folder.is_dir():
        stamp = digest(sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir()))
    code = [source.read_bytes()] if source.is_file() and not modality.is_built_in() else []
    twin = copy.copy(modality)  # Through `fingerprint`, which a plugin may have extended.
    vars(twin)["feature_inputs"] = lambda: (type(modality).__qualname__, sorted(values.items()), pooled, stamp, *code)
    return twin.fingerprint()
