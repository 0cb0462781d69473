"""Lays out a public data set, from its publisher's download, as the recipes and the benchmarks expect it."""

import argparse
import functools
import hashlib
import io
import json
import pickle
import re
import sys
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import av
import numpy as np

from multi_token.errors import MultiTokenError
from multi_token.outputs import claim_folder
from multi_token.settings.text import decode_text

Files = Mapping[PurePosixPath, Callable[[], bytes]]
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
EXERCISES = {
    **{"PEN": "pendulum", "ABD": "abduction", "FEL": "forward elevation", "IR": "internal rotation"},
    **{"ER": "external rotation", "TRAP": "trapezius extension", "ROW": "upright row"},
}
RECEIPT_QUESTIONS = {
    "company": "Which company issued this receipt?",
    "date": "What is the date on this receipt?",
    "address": "What is the company's address on this receipt?",
    "total": "What is the total on this receipt?",
}
DATA_KEYS = {"<speech>": "speech_audios", "<image>": "images", "<video>": "videos", "<vector>": "vectors"}
WINDOW, WINDOWS_A_RECORDING = 128, 10
MOUTH, CLIP_FRAMES = (slice(166, 262), slice(112, 208)), 12  # Of GRID's first speaker.


@dataclass(frozen=True)
class Example:
    id: str
    question: str
    answer: str
    media: bytes
    suffix: str
    is_test: bool


def held_out(group: str, one_in: int) -> bool:
    """The same on every machine, and for every member of a group."""
    return int(hashlib.sha256(group.encode()).hexdigest(), 16) % one_in == 0


def digits(files: Files) -> Iterator[Example]:
    for path, read in files.items():
        if match := re.fullmatch(r"(\d)_[a-z]+_(\d+)\.wav", path.name):
            answer, take = DIGITS[int(match[1])], int(match[2])
            yield Example(path.stem, "What is being said? <speech>", answer, read(), ".wav", take < 5)


def flowers(files: Files) -> Iterator[Example]:
    credits = "".join(decode_text(read()) for path, read in files.items() if path.name == "LICENSE.txt")
    photographers = dict(re.findall(r"([^/\s]+\.jpg) CC-BY by (.*?) - ", credits))
    for path, read in files.items():
        if path.suffix == ".jpg":
            is_test = held_out(photographers.get(path.name, path.name), 6)
            answer = path.parent.name.removesuffix("s")
            yield Example(path.stem, "<image> Which flower is this?", answer, read(), ".jpg", is_test)


def eurosat(files: Files) -> Iterator[Example]:
    taken = Counter[tuple[str, bool]]()
    for path, read in files.items():
        if path.suffix == ".jpg":
            answer = re.sub("(?<=[a-z])(?=[A-Z])", " ", path.parent.name).lower().replace("sea lake", "sea or lake")
            taken[answer, (is_test := held_out(path.name, 5))] += 1
            if taken[answer, is_test] <= (50 if is_test else 200):
                yield Example(path.stem, "<image> What kind of land is this?", answer, read(), ".jpg", is_test)


class ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        is_numpy = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype", "scalar")
        if not is_numpy and (module, name) != ("_codecs", "encode"):
            raise ValueError(f"the file asks for {module}.{name}, which is no array")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def exercises(files: Files) -> Iterator[Example]:
    for file in (io.BytesIO(read()) for path, read in files.items() if path.name == "watch_dataset.npy"):
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        data = ArraysOnly(file, encoding="latin1").load().item()
        recordings = list(zip(data["X"], data["y"], data["subject"], strict=True))
        training = np.concatenate([signal for signal, _, person in recordings if person <= 7])
        for number, (signal, label, person) in enumerate(recordings):
            signal = ((signal - training.mean(0)) / training.std(0)).astype(np.float32)
            for start in range(0, len(signal) - WINDOW + 1, WINDOW)[:WINDOWS_A_RECORDING]:
                np.save(saved := io.BytesIO(), signal[start : start + WINDOW])
                question = "<vector> Which shoulder exercise is this?"
                answer = EXERCISES[data["y_labels"][label]]
                yield Example(f"s{person:02}_{number}_{start}", question, answer, saved.getvalue(), ".npy", person > 7)


def mouth_clip(video: bytes, middle: int) -> bytes | None:
    """None for a damaged recording, of which the corpus has a few."""
    with av.open(io.BytesIO(video), "r") as source:
        frames = [frame.to_ndarray(format="rgb24")[MOUTH] for frame in source.decode(video=0)]
    if len(chosen := frames[max(0, middle - CLIP_FRAMES // 2) :][:CLIP_FRAMES]) < CLIP_FRAMES:
        return None
    with av.open(clip := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=25, width=96, height=96, pix_fmt="yuv420p")
        for pixels in chosen:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels, np.uint8), format="rgb24"))
            )
        container.mux(stream.encode())
    return clip.getvalue()


def lips(files: Files) -> Iterator[Example]:
    alignments = {path.stem: read for path, read in files.items() if path.suffix == ".align" and "s1" in path.parts}
    for path, read in files.items():
        if path.suffix == ".mpg" and path.stem in alignments:
            words = map(str.split, decode_text(alignments[path.stem]()).strip().splitlines())
            start, end, digit = next(word for word in words if word[2] in DIGITS)
            if clip := mouth_clip(read(), (int(start) + int(end)) // 2000):  # A frame has 1,000 ticks.
                yield Example(
                    path.stem, "<video> Which digit is being said?", digit, clip, ".mp4", held_out(path.stem, 4)
                )
            else:
                print(f"{path} is left out: it ends before its digit does.", file=sys.stderr)


def receipts(files: Files) -> Iterator[Example]:
    pictures = {path.stem: read for path, read in files.items() if path.suffix == ".jpg"}
    for path, read in files.items():
        is_labels = path.suffix in (".txt", ".json") and path.stem in pictures
        if is_labels and (text := decode_text(read())).lstrip().startswith("{"):  # The others list lines of print.
            fields = json.loads(text)
            picture = pictures[path.stem]()
            is_test = held_out(fields.get("company", "")[:8], 4)
            for name, question in RECEIPT_QUESTIONS.items():
                if answer := re.sub(r"^(RM|\$) ?(?=\d)", "", fields.get(name, "")):
                    yield Example(f"{path.stem}/{name}", f"<image> {question}", answer, picture, ".jpg", is_test)


def sentences(files: Files) -> Iterator[Example]:
    texts: dict[str, str] = {}
    for path, read in files.items():
        if path.name == "txt.done.data":  # CMU ARCTIC
            texts.update(re.findall(r'\( (\S+) "(.*)" \)', decode_text(read())))
        elif path.name.endswith(".trans.txt"):  # LibriSpeech
            texts.update(re.findall(r"(\S+) (.+)", decode_text(read())))
    for path, read in files.items():
        if path.suffix in (".wav", ".flac") and path.stem in texts and path.parent.name != "orig":
            group = path.stem.partition("-")[0]  # ARCTIC's sentence, or LibriSpeech's reader.
            name = f"{path.parts[0]}/{path.stem}"
            question = "Repeat what is said. <speech>"
            yield Example(name, question, texts[path.stem], read(), path.suffix, held_out(group, 10))


READERS = {one.__name__: one for one in (digits, flowers, eurosat, exercises, lips, receipts, sentences)}


def files_in(download: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Nothing is unpacked under a name from the archive."""
    if download.is_dir():
        paths = (path for path in download.rglob("*") if path.is_file())
        yield from ((path.relative_to(download.parent).as_posix(), path.read_bytes) for path in paths)
    elif zipfile.is_zipfile(download):
        archive = zipfile.ZipFile(download)
        yield from ((name, functools.partial(archive.read, name)) for name in archive.namelist())
    elif tarfile.is_tarfile(download):
        with tarfile.open(download) as packed:  # It can be read only in order, so it is held in memory.
            for member in packed:
                if member.isfile() and (file := packed.extractfile(member)):
                    yield member.name, io.BytesIO(file.read()).getvalue
    else:
        yield download.name, download.read_bytes


def prepare(name: str, downloads: Sequence[Path], folder: Path) -> Counter[str]:
    with claim_folder(folder) as output, output.staging() as staging:
        if output.contents():
            raise ValueError(f"{folder} is not empty")
        counts = write_rows(name, downloads, staging)
        output.publish(staging)
    return counts


def write_rows(name: str, downloads: Sequence[Path], folder: Path) -> Counter[str]:
    found = {PurePosixPath(path): read for download in downloads for path, read in files_in(download)}
    files = {path: found[path] for path in sorted(found) if not path.name.startswith(".")}
    lines: dict[str, list[str]] = {"train": [], "test": []}
    for example in READERS[name](files):
        file = f"media/{hashlib.sha256(example.media).hexdigest()[:16]}{example.suffix}"  # It gives no label away.
        (folder / "media").mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(example.media)
        (key,) = (key for placeholder, key in DATA_KEYS.items() if placeholder in example.question)
        messages = [{"role": "user", "content": example.question}, {"role": "assistant", "content": example.answer}]
        lines["test" if example.is_test else "train"].append(
            json.dumps({"id": example.id, key: [file], "messages": messages})
        )
    if not any(lines.values()):
        raise ValueError(
            f"nothing of {name} is in {', '.join(map(str, downloads))}. docs/benchmarks.md names the downloads"
        )
    for split, rows in lines.items():
        (folder / f"{split}.jsonl").write_text("".join(row + "\n" for row in rows))
    for path in (path for path in files if path.name.startswith(("LICENSE", "COPYING"))):
        with (folder / "LICENSE.txt").open("ab") as licences:
            licences.write(files[path]())
    return Counter({split: len(rows) for split, rows in lines.items()})


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=READERS)
    parser.add_argument("downloads", type=Path, nargs="+", help="Archives, or the folders that they were unpacked to.")
    parser.add_argument("--data", type=Path, default=Path("data"), help="Gets a folder of that name.")
    arguments = parser.parse_args(words)
    try:
        counts = prepare(arguments.name, arguments.downloads, folder := arguments.data / arguments.name)
    except (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
        sys.exit(f"error: {error}.")
    except MultiTokenError as error:
        sys.exit(f"error: {error}")
    print(f"{folder} has {counts['train']} rows to train on and {counts['test']} to test.")


if __name__ == "__main__":
    main()
