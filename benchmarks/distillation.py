"""Distillation against cross-entropy on the spoken digits, under instructions that no training row held.

The reference is the same frozen LM reading the digit's name. Training answers are its own, and so model-labelled.
"""

import random
from pathlib import Path

import torch
from common import LM, Row, answer_of, make_row, parser, read_rows, report, score, write_rows

import multi_token
from multi_token.inputs import collation
from multi_token.inputs.messages import parse_conversation
from multi_token.media.source import Access
from multi_token.training.objectives.distill import distillation

SEEN = ["Repeat this word: {}", "Write a sentence with the number {}", "Count up from {}", "Which word is this: {}"]
UNSEEN = [
    "What number comes after {}",
    "Translate into French: {}",
    "Write this as a digit: {}",
    "Name a fact about {}",
]
STEPS, TOKENS = 100, 8


def answers(checkpoint: Path | str, rows: list[Row]) -> list[str]:
    return [answer.text for answer in multi_token.load(checkpoint).predict(rows, max_new_tokens=TOKENS)]


@torch.no_grad()
def divergence(checkpoint: Path | str, spoken: list[Row], written: list[Row]) -> float:
    """Mean KL per token, along the reader's answer, from the LM reading to the LM hearing."""
    model, total, count = multi_token.load(checkpoint), 0.0, 0
    for start in range(0, len(spoken), 20):
        logits = []
        for rows in (spoken, written):
            turns = [parse_conversation(row, model.processor.modalities) for row in rows[start : start + 20]]
            logits.append(
                model(**collation.pack([model.processor.prepare(one, Access()) for one in turns], model.dtype)).logits
            )
        total, count = total + float(distillation(logits[0], logits[1], 1.0)), count + len(logits[0])
    return total / count


def main(data: Path, work: Path) -> None:
    chooser = random.Random(0)
    clips = chooser.sample(read_rows(data / "digits/train.jsonl"), 8 * STEPS)
    base = {"model_name_or_path": LM, "pretrain_projectors": True, "max_steps": STEPS, "overwrite_output_dir": True}
    base["modalities"] = [{"builder": "audio_whisper", "encoder": "openai/whisper-tiny", "projector_width": 256}]
    models: dict[str, Path | str] = {"aligned": "smol-digits"}
    questions = [form.format(word) for form in SEEN + UNSEEN for word in sorted(set(map(answer_of, clips)))]
    read = dict(
        zip(questions, answers(models["transcribe"], [make_row(question, "") for question in questions]), strict=True)
    )

    def rows_for(clips: list[Row], forms: list[str]) -> tuple[list[Row], list[Row]]:
        spoken, written = [], []
        for clip in clips:
            form, word = chooser.choice(forms), answer_of(clip)
            answer = read[form.format(word)]
            spoken.append(
                make_row(form.format("<speech>"), answer, speech_audios=clip["speech_audios"], transcripts=[word])
            )
            written.append(make_row(form.format(word), answer))
        return spoken, written

    varied = write_rows(work / "varied.jsonl", rows_for(clips, SEEN)[0])
    for name in ("cross_entropy", "distill"):
        models[name] = work / name
        multi_token.train(
            rows=varied, **base, objective="distill" if name == "distill" else "sft", output_dir=models[name]
        )
    spoken, written = rows_for(chooser.sample(read_rows(data / "digits/test.jsonl"), 120), UNSEEN)
    for name, model in models.items():
        agreement = score([answer_of(row) for row in written], answers(model, spoken))
        report(name, rows=len(spoken), kl=divergence(model, spoken, written), **agreement)


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    main(arguments.data, arguments.work / "distillation")
