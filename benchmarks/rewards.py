"""What rewards alone teach, and the speed of LoRA on SmolVLM beside TRL's trainers, for rewards and for answers."""

import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers as tf
import trl
from common import Row, answer_of, evaluate, parser, read_rows, report
from PIL import Image

import multi_token

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"
COMMON = {"learning_rate": 1e-5, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}


def learn(data: Path, work: Path) -> None:
    training, test = data / "digits/train.jsonl", data / "digits/test.jsonl"
    for name in ("weak", "rewarded"):
        shutil.rmtree(work / name, ignore_errors=True)
    multi_token.train(rows=training, config="digits", max_steps=20, output_dir=work / "weak")
    started = time.monotonic()
    multi_token.train(work / "weak", training, config="digits_grpo", output_dir=work / "rewarded")
    seconds = round(time.monotonic() - started)
    for name in ("weak", "rewarded"):
        scores = evaluate(work / name, test, tokens=3)
        report(name, exact_match=scores["exact_match"], shuffled=scores["shuffled"]["exact_match"], seconds=seconds)


class Clock(tf.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(time.monotonic())

    on_step_end = on_train_begin


def ours(rows: list[Row], **flags: Any) -> list[float]:
    """When training began, and when each step ended. It starts with an empty feature cache."""
    with tempfile.TemporaryDirectory() as cache:
        multi_token.train(
            SMOLVLM,
            rows,
            max_tiles=1,
            callbacks=[clock := Clock()],
            feature_cache_dir=f"{cache}/features",
            output_dir=f"{cache}/run",
            **COMMON,
            **flags,
        )
    return clock.times


def theirs(kind: str, rows: list[Row], reward_funcs: Any = None, **flags: Any) -> list[float]:
    """With one tile, float32, no checkpointing, and LoRA of our rank on the same layers."""
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    examples = [
        {"image": Image.open(row["image"]), "prompt": [{"role": "user", "content": QUESTION}]}
        | ({} if reward_funcs else {"completion": [{"role": "assistant", "content": row["answer"]}]})
        for row in rows
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{kind}Config")(folder, **COMMON, **flags, bf16=False, activation_checkpointing=False)
        options = {"args": config, "processing_class": processor, "peft_config": lora, "callbacks": [clock := Clock()]}
        options |= {"reward_funcs": reward_funcs} if reward_funcs else {}
        getattr(trl, f"{kind}Trainer")(model, train_dataset=datasets.Dataset.from_list(examples), **options).train()
    return clock.times


def photos(data: Path, count: int) -> list[Row]:
    rows = random.Random(0).sample(read_rows(data / "flowers/train.jsonl"), count)
    return [{"image": row["images"][0], "prompt": f"<image>{QUESTION}", "answer": answer_of(row)} for row in rows]


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """So that every answer has an advantage, and neither side can leave one out."""
    return [random.random() for _ in completion_ids]


def grpo(data: Path, work: Path) -> None:
    """Steps of one new photo each, with 8 answers of up to 32 tokens. The first step is left out."""
    flags = {"reward_funcs": [varied], "max_completion_length": 32, "max_steps": 4}
    sides = ours(photos(data, 4), objective="grpo", **flags), theirs("GRPO", photos(data, 4), **flags)
    own, other = ((times[-1] - times[1]) / 3 for times in sides)
    report("seconds a GRPO step", ours=round(own, 1), trl=round(other, 1), ratio=round(other / own, 2))


def sft(data: Path, work: Path) -> None:
    flags = {"num_train_epochs": 2, "per_device_train_batch_size": 4}
    own, other = ours(photos(data, 12), objective="sft", **flags), theirs("SFT", photos(data, 12), **flags)
    ratios = [round((other[step + 3] - other[step]) / (own[step + 3] - own[step]), 2) for step in (0, 3)]
    report("rows a second against SFTTrainer", first_epoch=ratios[0], second_epoch=ratios[1], our_first=own[3] - own[0])


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("names", nargs="+", choices=["learn", "grpo", "sft"])
    arguments = flags.parse_args()
    for name in arguments.names:
        {"learn": learn, "grpo": grpo, "sft": sft}[name](arguments.data, arguments.work)
