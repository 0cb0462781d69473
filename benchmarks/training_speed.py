"""Our trainer beside a plain transformers-and-peft loop: the same rows, order, prompt, LoRA, batch and start."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from common import LM, Row, parser, peak_mb, read_rows, report, write_rows
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, set_seed

import multi_token
from multi_token.inputs.messages import parse_conversation
from multi_token.media.source import Access
from multi_token.modalities.registry import build_modality
from multi_token.settings.modalities import ModalitySpec
from multi_token.training import preparation
from multi_token.training.trainer import MultimodalTrainer

BATCH, RATE = 8, 2e-4
WHISPER = {"builder": "audio_whisper", "encoder": "openai/whisper-tiny"}
MODALITIES = {
    "digits": WHISPER,
    "sentences": WHISPER,
    "flowers": {"builder": "image", "encoder": "facebook/dinov2-small"},
}
SETTINGS = {"model_name_or_path": LM, "learning_rate": RATE, "lr_scheduler_type": "constant", "warmup_steps": 0}
SETTINGS["objective"] = "sft"


def ours(rows: list[Row], modality: Row) -> dict[str, Any]:
    """Counts all but loading the models and the last save: checking rows, filling a cold cache, and the steps."""
    seen: dict[str, Any] = {"seconds": 0.0}
    check, run = preparation.load_run_data, MultimodalTrainer.train

    def timed(function: Any, *args: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = function(*args, **options)
        seen["seconds"] += time.perf_counter() - started
        return result

    def observed(trainer: Any, **options: Any) -> None:
        trained = trainer.multimodal.named_parameters()
        seen["start"] = {name: value.detach().clone() for name, value in trained if value.requires_grad}
        seen["order"], seen["model"] = [sample.place for sample in trainer.train_sampler()], trainer.multimodal
        timed(run, trainer, **options)
        seen["losses"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    preparation.load_run_data, MultimodalTrainer.train = lambda *args: timed(check, *args), observed
    with tempfile.TemporaryDirectory() as folder:
        places = {"dataset_path": write_rows(Path(folder, "rows.jsonl"), rows), "output_dir": f"{folder}/out"}
        steps = {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        multi_token.train(**SETTINGS, **places, **steps, modalities=[modality], feature_cache_dir=f"{folder}/cache")
    preparation.load_run_data, MultimodalTrainer.train = check, run
    return seen


def plain_loop(rows: list[Row], modality: Row, run: dict[str, Any]) -> tuple[float, list[float]]:
    """Encodes at every step, pads the batch, and takes logits everywhere."""
    set_seed(0)
    stock = AutoModelForCausalLM.from_pretrained(LM, dtype=torch.float32)
    lm = get_peft_model(stock, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    processor, (projector,) = run["model"].processor, run["model"].projectors
    encoder = build_modality(ModalitySpec.parse(modality), torch.device("cpu"))
    lm.load_state_dict(
        {name[3:]: value for name, value in run["start"].items() if name.startswith("lm.")}, strict=False
    )
    projector.load_state_dict(
        {name[13:]: value for name, value in run["start"].items() if name.startswith("projectors.")}
    )
    parameters = [part for part in (*lm.parameters(), *projector.parameters()) if part.requires_grad]
    optimizer, losses, started = (
        torch.optim.AdamW(parameters, RATE, weight_decay=0, fused=True),
        [],
        time.perf_counter(),
    )
    for first in range(0, len(rows), BATCH):
        batch = [parse_conversation(rows[index], processor.modalities) for index in run["order"][first : first + BATCH]]
        prompts = [processor.prepare(turns, Access()) for turns in batch]
        with torch.no_grad():
            features = encoder.encode([prompt.spans[0]["media"]["inputs"] for prompt in prompts])
        ids = pad_sequence([torch.tensor(prompt.ids) for prompt in prompts], batch_first=True)
        labels = pad_sequence([torch.tensor(prompt.labels) for prompt in prompts], batch_first=True, padding_value=-100)
        mask = pad_sequence([torch.ones(len(prompt.ids)) for prompt in prompts], batch_first=True)
        embeddings = lm.get_input_embeddings()(ids).clone()
        for index, (prompt, tokens) in enumerate(zip(prompts, projector(features), strict=True)):
            embeddings[index, prompt.spans[0]["start"] : prompt.spans[0]["start"] + len(tokens)] = tokens
        loss = lm(inputs_embeds=embeddings, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return time.perf_counter() - started, losses


def compare(name: str, rows: list[Row]) -> None:
    run = ours(rows, MODALITIES[name])
    seconds, losses = plain_loop(rows, MODALITIES[name], run)
    figures = {"rows": len(rows), "ours": len(rows) / run["seconds"], "same_features": len(rows) / seconds}
    figures["largest_loss_gap"] = max(abs(first - second) for first, second in zip(losses, run["losses"], strict=True))
    if MODALITIES[name] is WHISPER:
        figures["padded_to_30_s"] = len(rows) / plain_loop(rows, {**WHISPER, "window": "full"}, run)[0]
    report(name, **figures)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("names", nargs="+", choices=[*MODALITIES, "scaling", "once"])
    flags.add_argument("--rows", type=int, default=64)
    arguments = flags.parse_args()
    for chosen in arguments.names:
        every = read_rows(arguments.data / (chosen if chosen in MODALITIES else "digits") / "train.jsonl")
        sample = random.Random(0).sample(every, arguments.rows)
        if chosen == "once":
            each = ours(sample, WHISPER)["seconds"] / len(sample)
            report("once", rows=len(sample), seconds_a_row=each, peak_mb=peak_mb())
        elif chosen == "scaling":  # In processes of their own, for the peak memory.
            for count in (arguments.rows, 10 * arguments.rows):
                command = [sys.executable, __file__, "once", "--data", arguments.data, "--rows", str(count)]
                print(json.dumps(json.loads(subprocess.check_output(command).splitlines()[-1])), flush=True)
        else:
            compare(chosen, sample)
