"""Early stopping, batch prediction and preferences."""

import filecmp
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from common import LM, Row, answer_of, evaluate, parser, peak_mb, read_rows, report

import multi_token
from multi_token.settings.recipes import read_recipe

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def early_stopping(data: Path, work: Path) -> None:
    training, test = (read_rows(data / "flowers" / f"{split}.jsonl") for split in ("train", "test"))
    steps, started = 10 * read_recipe("flowers")["max_steps"], time.monotonic()
    choosing = {"validation_fraction": 0.1, "metric_for_best_model": "exact_match", "early_stopping_patience": 3}
    output = {"output_dir": work / "early_stopping", "overwrite_output_dir": True}
    run = multi_token.train(rows=training, config="flowers", max_steps=steps, **choosing, **output)
    seconds = round(time.monotonic() - started)
    ours = evaluate(run.output_dir, test, no_shuffled=True)["exact_match"]
    report("early stopping", given=steps, taken=run.steps, seconds=seconds, ours=ours)


def run_predict(folder: Path, output: Path, *, kill_at: int = 0) -> Row:
    """The time is taken from the first written line to the last, and so leaves the start out."""
    flags = [
        "--model_lora_path",
        "smol-digits",
        "--dataset_path",
        folder,
        "--output_path",
        output,
        "--choices",
        *DIGITS,
    ]
    process = subprocess.Popen([sys.executable, "-m", "multi_token", "predict", *flags])
    seen, peak = {}, 0
    while process.poll() is None:
        peak = max(peak, peak_mb(process.pid))
        if lines := output.read_bytes().count(b"\n") if output.exists() else 0:
            seen.setdefault(lines, time.monotonic())
        if kill_at and lines >= kill_at:
            time.sleep(1)
            process.kill()
        time.sleep(0.05)
    first, last = min(seen), max(seen)
    return {"seconds_a_file": (seen[last] - seen[first]) / max(1, last - first), "peak_mb": peak}


def predict(data: Path, work: Path) -> None:
    clips = [row["speech_audios"][0] for row in read_rows(data / "digits/train.jsonl")]
    random.Random(0).shuffle(clips)
    shutil.rmtree(folder := work / "predict", ignore_errors=True)
    for count in (200, 2000):
        (folder / str(count)).mkdir(parents=True)
        for clip in clips[:count]:
            shutil.copy(clip, folder / str(count))
        report("predict", files=count, **run_predict(folder / str(count), folder / f"{count}.csv"))
    run_predict(folder / "200", folder / "killed.csv", kill_at=100)
    lines = len((folder / "killed.csv").read_bytes().splitlines())
    run_predict(folder / "200", folder / "killed.csv")
    report("predict", killed_at=lines, same=filecmp.cmp(folder / "killed.csv", folder / "200.csv", shallow=False))


def as_pairs(rows: list[Row]) -> list[Row]:
    """The rejected answer is another digit, at random."""
    chooser = random.Random(0)
    return [{**row, "rejected_response": chooser.choice([d for d in DIGITS if d != answer_of(row)])} for row in rows]


def preferences(data: Path, work: Path) -> None:
    """From a model that has had too few steps to hear the digits well."""
    rows, test = (read_rows(data / "digits" / f"{split}.jsonl") for split in ("train", "test"))
    random.Random(0).shuffle(rows)
    model = multi_token.create(LM, [{"builder": "speech", "encoder": "openai/whisper-tiny"}])
    multi_token.train(model, rows[:160], max_steps=20, pretrain_projectors=True)
    for stage in ("before", "after"):
        if stage == "after":
            multi_token.train(model, as_pairs(rows[160:960]), objective="dpo", max_steps=100, pretrain_projectors=True)
        scores = multi_token.evaluate(model, as_pairs(test), max_new_tokens=4)
        shuffled = scores["shuffled"]["preference_accuracy"]
        report(
            "dpo", stage=stage, accuracy=scores["preference_accuracy"], shuffled=shuffled, exact=scores["exact_match"]
        )


if __name__ == "__main__":
    benchmarks = {"early_stopping": early_stopping, "predict": predict, "dpo": preferences}
    flags = parser(__doc__)
    flags.add_argument("names", nargs="+", choices=benchmarks)
    arguments = flags.parse_args()
    for chosen in arguments.names:
        benchmarks[chosen](arguments.data, arguments.work)
