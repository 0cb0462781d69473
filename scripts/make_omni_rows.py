"""Writes the rows for configs/smol_omni.yaml: sentences to repeat, and spoken questions to answer.

A question is synthesised, and its answer is what SmolVLM says to the same question typed, so those rows are
model-labelled. Without them the new projector would teach the model to repeat whatever it hears.
"""

import argparse
import json
import random
from pathlib import Path
from typing import TypedDict

import numpy as np
import soundfile

import multi_token
from multi_token.cli.spoken_digits import load_voices, speak
from multi_token.outputs import claim_folder

SUBJECTS = {
    "What is the capital of {}?": "Spain, Italy, Egypt, Canada, Germany, China, Russia, Greece, Cuba, Ireland",
    "What color is {}?": "grass, snow, coal, a lemon, a carrot, blood, milk, a frog",
    "Where do {} live?": "whales, camels, penguins, lions, monkeys, bees",
    "What do {} eat?": "cows, pandas, cats, rabbits, sharks, horses",
    "Who wrote {}?": "Hamlet, Oliver Twist, War and Peace, The Hobbit",
    "Name one {}.": "fruit, planet, river, metal, sport, language",
    "What is the opposite of {}?": "hot, tall, fast, dark, happy, old",
    "Is {} an animal?": "a dog, a table, a tiger, a car",
}
ABOUT_A_PHOTO = ["What is this?", "What color is it?", "Is this indoors or outdoors?", "Is there a person here?"]
REQUESTS = ["Repeat what is said. <speech>"] * 3 + ["What is being said? <speech>", "Transcribe this. <speech>"]


class SourceRow(TypedDict):
    messages: list[dict[str, str]]
    speech_audios: list[str]
    images: list[str]


def row(question: str, answer: str, **media: list[str]) -> str:
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages, **media}) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=Path, required=True, help="JSONL rows of speech with its text.")
    parser.add_argument("--photos", type=Path, required=True, help="JSONL rows with images.")
    parser.add_argument("--output_dir", type=Path, required=True)
    arguments = parser.parse_args()
    with claim_folder(arguments.output_dir) as output, output.staging() as staging:
        if output.contents():
            parser.error(f"{output.path} is not empty")
        write_rows(arguments, staging)
        output.publish(staging)


def write_rows(arguments: argparse.Namespace, output: Path) -> None:
    chooser = random.Random(0)
    rng = np.random.default_rng(0)

    def sample(file: Path, count: int) -> list[SourceRow]:
        return [json.loads(line) for line in chooser.sample(file.read_text().splitlines(), count)]

    repeats = []
    for source in sample(arguments.sentences, 240):
        text = source["messages"][-1]["content"]
        clip = arguments.sentences.parent / source["speech_audios"][0]
        text = text.capitalize() + "." if text.isupper() else text
        repeats.append(row(chooser.choice(REQUESTS), text, speech_audios=[str(clip.resolve())]))
    (output / "repeat.jsonl").write_text("".join(repeats))

    model = multi_token.load("HuggingFaceTB/SmolVLM-256M-Instruct", max_tiles=1)
    voices = load_voices()
    photos = [str((arguments.photos.parent / source["images"][0]).resolve()) for source in sample(arguments.photos, 4)]
    asked: list[tuple[str, list[str]]] = [(question, [photo]) for photo in photos for question in ABOUT_A_PHOTO]
    asked += [(form.format(subject), []) for form, subjects in SUBJECTS.items() for subject in subjects.split(", ")]
    questions = []
    for number, (question, images) in enumerate(asked):
        lead = "<image>" * len(images)
        answer = model.chat(lead + question, images=images, max_new_tokens=24, stop=["\n", ". "])
        soundfile.write(output / f"{number}.wav", speak(chooser.choice(voices), question, rng), 16_000)
        request = chooser.choice(["<speech>", "<speech>", "Answer the question. <speech>"])
        questions.append(row(lead + request, answer.rstrip(".") + ".", speech_audios=[f"{number}.wav"], images=images))
    (output / "questions.jsonl").write_text("".join(questions))


if __name__ == "__main__":
    main()
