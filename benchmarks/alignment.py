"""The defaults on labelled data, beside a linear probe and the LM on reading; and what LoRA leaves of the LM."""

import random
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
from common import LM, Row, answer_of, evaluate, parser, read_rows, report, score
from scipy.signal import resample_poly
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import multi_token
from multi_token.inputs.feature_cache import FeatureCache
from multi_token.inputs.messages import parse_conversation
from multi_token.media.source import Access
from multi_token.modalities.encoder import Encoder

WHISPER, DINO = "openai/whisper-tiny", "facebook/dinov2-small"
MODALITIES = {
    "digits": {"builder": "speech", "encoder": WHISPER},
    "flowers": {"builder": "image", "encoder": DINO},
    "eurosat": {"builder": "image", "encoder": DINO},
    "exercises": {"builder": "signal"},
}
INSTRUCTIONS = """Write a sentence about {}.
Spell {} letter by letter.
Translate {} into French.
{} Tell me one fact about this.
Define {}.
What rhymes with {}?
Write a short poem about "{}".
Is {} an animal? Answer yes or no.
Explain {} to a child.
Give me three words that go with {}.
Here is a note: {}. Repeat it twice.
Why might someone care about {}?
Ask me a question about {}.
Write a headline with {} in it.
{}, what comes to mind?
Put {} in capital letters.
Compare {} with a stone.
Make a riddle whose answer is {}.
Describe ({}) briefly.
Where would I come across {}?""".splitlines()
# Each with a pattern for a right answer. None is among the questions that training holds the LM to.
FACTS = {
    **{
        f"What is the capital of {country}?": city
        for country, city in (
            pair.split(":")
            for pair in [
                "France:Paris",
                "Japan:Tokyo",
                "Italy:Rome",
                "Germany:Berlin",
                "Spain:Madrid",
                "Russia:Moscow",
                "Egypt:Cairo",
                "China:Beijing",
                "Greece:Athens",
                "Canada:Ottawa",
            ]
        )
    },
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Vinci",
    "Who was the first president of the United States?": "Washington",
    "Who developed the theory of relativity?": "Einstein",
    "Who was the first person to walk on the Moon?": "Armstrong",
    "Who wrote Pride and Prejudice?": "Austen",
    "What is the largest planet in the solar system?": "Jupiter",
    "Which planet is known as the Red Planet?": "Mars",
    "What is the largest ocean?": "Pacific",
    "What is the tallest mountain in the world?": "Everest",
    "What is the chemical formula of water?": "H2O|H₂O",
    "What is the chemical symbol for gold?": r"\bAu\b",
    "Which gas do plants take from the air?": "carbon dioxide|CO2",
    "How many days are in a week?": r"seven|\b7\b",
    "How many months are in a year?": r"twelve|\b12\b",
    "How many sides does a triangle have?": r"three|\b3\b",
    "What is 2 + 2?": r"four|\b4\b",
    "In which year did World War II end?": "1945",
    "What language is spoken in Brazil?": "Portuguese",
    "What is the currency of Japan?": "yen",
    "In which city is the Eiffel Tower?": "Paris",
    "In which country are the pyramids of Giza?": "Egypt",
    "What color is a ripe banana?": "yellow",
    "What do bees make?": "honey",
    "Which organ pumps blood?": "heart",
    "What is the fastest land animal?": "cheetah",
    "What is the opposite of hot?": "cold",
    "What is frozen water called?": r"\bice\b",
    "Which star is closest to the Earth?": r"\bsun\b",
    "What is the boiling point of water in Celsius?": "100",
}


def splits(data: Path, name: str) -> tuple[list[Row], list[Row]]:
    return read_rows(data / name / "train.jsonl"), read_rows(data / name / "test.jsonl")


def train(rows: list[Row], modality: Row, folder: Path, base: str = LM, **flags: object) -> multi_token.Model:
    shutil.rmtree(folder, ignore_errors=True)
    return multi_token.train(
        rows=rows, model_name_or_path=base, modalities=[modality], output_dir=folder, **flags
    ).model


def media_of(row: Row) -> Row:
    return {key: row[key] for key in row.keys() & {"speech_audios", "images", "vectors"}}


def asking(text: str, **media: object) -> Row:
    return {"messages": [{"role": "user", "content": text}], **media}


def features(model: multi_token.Model, rows: list[Row]) -> np.ndarray:
    """The frozen encoder's one vector for each item: its class token, or its mean over time."""
    processor, cache = model.processor.for_disk_cache(), FeatureCache()
    prompts = [processor.prepare(parse_conversation(row, model.modalities), Access(), cache) for row in rows]
    return np.stack([prompt.spans[0]["media"]["features"].mean(0) for prompt in processor.encode(prompts, cache)])


def agreement(model: multi_token.Model, rows: list[Row], count: int) -> dict[str, float]:
    """Each instruction with `count` rightly recognised items, against the LM on reading their answers."""
    right = [row for row, found in zip(rows, model.predict(rows), strict=True) if found.text == answer_of(row)]
    (modality,) = model.modalities.values()
    chooser = random.Random(0)
    cases = [(text, row) for text in INSTRUCTIONS for row in chooser.sample(right, count)]
    heard = [asking(text.format(modality.settings.placeholder), **media_of(row)) for text, row in cases]
    read = [asking(text.format(answer_of(row))) for text, row in cases]
    ours, theirs = (model.predict(side, max_new_tokens=8) for side in (heard, read))
    same = [first.text == second.text for first, second in zip(ours, theirs, strict=True)]
    return {"cases": len(cases), "same_8_tokens": float(np.mean(same))}


def timing(name: str, data: Path, work: Path) -> None:
    """From an empty feature cache. The encoder's time leaves out the reading and decoding of the files."""
    spent, encode = [], Encoder.forward

    def timed(encoder: Encoder, inputs: list[object]) -> object:
        started = time.monotonic()
        outputs = encode(encoder, inputs)
        spent.append(time.monotonic() - started)
        return outputs

    started = time.monotonic()
    with mock.patch.object(Encoder, "forward", timed):
        train(splits(data, name)[0], MODALITIES[name], work / name, feature_cache=False)
    report(f"{name} timing", seconds=round(time.monotonic() - started), encoding=round(sum(spent)))


def defaults(name: str, data: Path, work: Path) -> None:
    training, test = splits(data, name)
    started = time.monotonic()
    model = train(training, MODALITIES[name], work / name)
    seconds, scores = round(time.monotonic() - started), evaluate(work / name, test)
    figures = {key: scores[key] for key in ("exact_match", "unfamiliar", "calibration_error", "text_drift")}
    if "encoder" in MODALITIES[name]:
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        folds = KFold(5, shuffle=True, random_state=0)
        search = GridSearchCV(probe, {"logisticregression__C": [0.01, 0.1, 1, 10]}, cv=folds)
        search.fit(features(model, training), [answer_of(row) for row in training])
        figures["probe"] = search.score(features(model, test), [answer_of(row) for row in test])
    report(name, **figures, shuffled=scores["shuffled"]["exact_match"], **agreement(model, test, 3), seconds=seconds)


def unfamiliar(data: Path, work: Path) -> None:
    """Needs the model of `flowers`."""
    for name in ("eurosat", "receipts"):
        pictures = sorted({row["images"][0] for row in read_rows(data / name / "test.jsonl")})
        rows = [{"image": picture, "answer": "none"} for picture in pictures]
        report(
            "unfamiliar",
            of=name,
            pictures=len(rows),
            share=evaluate(work / "flowers", rows, no_shuffled=True)["unfamiliar"],
        )


def phone(data: Path, work: Path) -> None:
    """The test signals of `exercises` as a phone would export them: with a clock, in another order, twice as fast."""
    training, test = splits(data, "exercises")
    names = ["ax", "ay", "az", "wx", "wy", "wz"]
    train(training, {"builder": "signal", "columns": names, "rate": 50}, work / "phone")
    (folder := work / "phone_files").mkdir(exist_ok=True)
    exported = []
    for index, row in enumerate(test):
        table = pandas.DataFrame(resample_poly(np.load(row["vectors"][0]), 2, 1, padtype="line"), columns=names)
        table["timestamp"] = 1_772_442_000_000 + 60_000 * index + 10 * table.index
        table[["timestamp", *names[::-1]]].to_csv(file := folder / f"{index}.csv", index=False)
        exported.append({**row, "vectors": [str(file)]})
    clean, other = (evaluate(work / "phone", rows, no_shuffled=True)["exact_match"] for rows in (test, exported))
    report("phone", clean=clean, exported=other)


def larger(data: Path, work: Path) -> None:
    training, test = splits(data, "digits")
    model = train(training, MODALITIES["digits"], work / "larger", "HuggingFaceTB/SmolLM2-360M-Instruct")
    report("360M", **agreement(model, test, 3))


def pairs(data: Path, work: Path) -> None:
    """Speaker and digit, with two digits of each speaker held out; and prompts with two clips."""

    def with_columns(row: Row) -> Row:
        speaker, digit = row["id"].split("_")[1], answer_of(row)
        return {**media_of(row), "speaker": speaker, "digit": digit, "answer": f"{speaker} says {digit}"}

    training, test = (list(map(with_columns, rows)) for rows in splits(data, "digits"))
    speakers, digits = (sorted({row[column] for row in training}) for column in ("speaker", "digit"))
    held_out = {
        f"{name} says {digits[(2 * place + step) % 10]}" for place, name in enumerate(speakers) for step in (0, 1)
    }
    kept = [row for row in training if row["answer"] not in held_out]
    model = train(kept, MODALITIES["digits"], work / "pairs", describe="{speaker} says {digit}")
    unseen, seen = ([row for row in test if (row["answer"] in held_out) == side] for side in (True, False))
    scores = [evaluate(work / "pairs", rows, no_shuffled=True) for rows in (unseen, seen)]
    chooser = random.Random(0)
    both, text = [chooser.sample(seen, 2) for _ in range(40)], "First {}, then {}. Which number is larger?"
    heard = [
        asking(text.format("<speech>", "<speech>"), speech_audios=[row["speech_audios"][0] for row in two])
        for two in both
    ]
    read = [asking(text.format(*(row["answer"] for row in two))) for two in both]
    ours, theirs = ([answer.text for answer in model.predict(side, max_new_tokens=8)] for side in (heard, read))
    report(
        "pairs",
        unseen=scores[0]["exact_match"],
        unseen_unfamiliar=scores[0]["unfamiliar"],
        clips=len(unseen),
        seen=scores[1]["exact_match"],
        two_clips=float(np.mean(np.array(ours) == np.array(theirs))),
    )


def known_facts(model: multi_token.Model) -> set[str]:
    answers = model.predict([asking(question) for question in FACTS], max_new_tokens=32)
    return {
        question
        for question, answer in zip(FACTS, answers, strict=True)
        if re.search(FACTS[question], answer.text, re.I)
    }


def open_speech(data: Path, work: Path, rows: int, **flags: object) -> None:
    """On so many training rows, and a third as many test rows. A small sample, too, gets only three epochs."""
    training, test = splits(data, "sentences")
    training, test = random.Random(0).sample(training, rows), random.Random(0).sample(test, min(rows // 3, len(test)))
    before, started = known_facts(multi_token.create(LM, [{"builder": "vector", "size": 1}])), time.monotonic()
    model = train(training, MODALITIES["digits"], work / "sentences", num_train_epochs=3, **flags)
    seconds, scores = round(time.monotonic() - started), evaluate(work / "sentences", test, tokens=64, no_shuffled=True)
    figures = {"wer": scores["wer"], "text_drift": scores["text_drift"], "seconds": seconds}
    if scores["transcript"]:
        processor, cache = model.processor.for_disk_cache(), FeatureCache()
        prompts = [processor.prepare(parse_conversation(row, model.modalities), Access(), cache) for row in test]
        transcripts = [prompt.spans[0]["media"]["note"] for prompt in prompts]
        figures["whisper_wer"] = score([answer_of(row) for row in test], transcripts)["wer"]
    report("open speech", **flags, **figures, facts_before=len(before), facts_kept=len(before & known_facts(model)))


if __name__ == "__main__":
    others = {"unfamiliar": unfamiliar, "larger": larger, "phone": phone, "pairs": pairs}
    flags = parser(__doc__)
    flags.add_argument("names", nargs="+", choices=[*MODALITIES, *others, "sentences"])
    flags.add_argument("--timing", action="store_true", help="Only time the training of the named datasets.")
    flags.add_argument("--rows", type=int, default=1472, help="For sentences.")
    flags.add_argument("--anchor_weight", type=float, help="For sentences. With 0, nothing holds the text answers.")
    arguments = flags.parse_args()
    for chosen in arguments.names:
        if chosen in MODALITIES:
            (timing if arguments.timing else defaults)(chosen, arguments.data, arguments.work)
        elif chosen == "sentences":
            weight = {} if arguments.anchor_weight is None else {"anchor_weight": arguments.anchor_weight}
            open_speech(arguments.data, arguments.work, arguments.rows, **weight)
        else:
            others[chosen](arguments.data, arguments.work)
