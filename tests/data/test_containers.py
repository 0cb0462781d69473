"""Every container gives the same rows, and a split means the same in each."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import datasets
import pytest
import tiny
from row_tools import put, report_of

from multi_token import MultiTokenError
from multi_token.cli.main import main
from multi_token.data import files


def answers(model, rows, **flags):
    report = report_of(model, rows, prompt="Q", **flags)
    report.enforce(0)
    return sorted(report.answers.elements())


def table(*answers, **more):
    return [{"file": "a.png", "answer": answer, **more} for answer in answers]


def packed(kind, content):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("rows.jsonl", content)
    elif kind == "parquet":
        datasets.Dataset.from_list(content).to_parquet(file)
    else:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, member in content.items():
                (info := tarfile.TarInfo(name)).size = len(member)
                archive.addfile(info, io.BytesIO(member))
    return file.getvalue()


PHOTO = tiny.png()
LINES = "".join(json.dumps(row) + "\n" for row in table("cat", "dog")).encode()
MARKED = [
    *table("no", split="test"),
    *table("cat", split="train"),
    *table("dog", split="Training"),
    *table("no", split="dev"),
]
NAMED = [{"file_name": "x/a.png", "text": "cat"}, {"file_name": "y/a.png", "text": "dog"}]
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"image_id": 1, "caption": "cat"}, {"image_id": 1, "caption": "dog"}],
}
# What to give as --dataset_path, and the files. The training answers are always cat and dog.
CONTAINERS = {
    "r.jsonl.gz": {"r.jsonl.gz": gzip.compress(LINES)},
    "r.jsonl.bz2": {"r.jsonl.bz2": bz2.compress(LINES)},
    "r.csv.xz": {"r.csv.xz": lzma.compress(b"file,answer\na.png,cat\na.png,dog\n")},
    "r.zip": {"r.zip": packed("zip", LINES)},
    "r.tar": {"r.tar": packed("tar", {"0.png": PHOTO, "0.txt": b"cat", "1.png": PHOTO, "1.txt": b"dog"})},
    "part-*.jsonl": {"part-0.jsonl": table("cat"), "part-1.jsonl": table("dog")},
    "*.jsonl": {"train.jsonl": table("cat", "dog"), "test.jsonl": table("no")},
    "hub": {
        "hub/data/a.png": PHOTO,
        **{
            f"hub/data/{name}-of-00002.parquet": packed("parquet", table(answer))
            for name, answer in (("train-00000", "cat"), ("train-00001", "dog"), ("test-00000", "no"))
        },
    },
    "marked.jsonl": {"marked.jsonl": MARKED},
    "marked.parquet": {"marked.parquet": packed("parquet", MARKED)},
    "marked.csv": {"marked.csv": "file,answer,Set\na.png,no,test\na.png,cat,train\na.png,dog,train\n"},
    "by_key.json": {"by_key.json": json.dumps({"train": table("cat", "dog"), "test": table("no")})},
    "coco.json": {"coco.json": json.dumps(COCO)},
    "captions.jsonl": {"captions.jsonl": [{"image": "a.png", "caption": ["cat", "dog"]}]},
    "voice": {
        "voice/clips/1.png": PHOTO,
        "voice/train.tsv": "path\tsentence\n1.png\tcat\n1.png\tdog\n",
        "voice/test.tsv": "path\tsentence\n1.png\tno\n",
        "voice/validated.tsv": "path\tsentence\n1.png\tno\n",
    },
    "meta": {"meta/x/a.png": PHOTO, "meta/y/a.png": PHOTO, "meta/metadata.jsonl": NAMED},
    "metas": {
        "metas/train/a.png": PHOTO,
        "metas/train/metadata.csv": "file_name,text\na.png,cat\na.png,dog\n",
        "metas/test/metadata.csv": "file_name,text\na.png,no\n",
    },
    "one_meta": {
        "one_meta/train/a.png": PHOTO,
        "one_meta/metadata.csv": "file_name,text\ntrain/a.png,cat\ntest/a.png,no\ntrain/a.png,dog\n",
    },
    "splits": {
        f"splits/{name}/1.png": PHOTO
        for name in ("Training/cat", "Training/dog", "Testing/cat", "Testing/dog", "extra/no")
    },
    "inside": {f"inside/{name}/1.png": PHOTO for name in ("cat/train", "cat/test", "dog/train", "dog/test")},
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_its_training_rows(seeing, here, name, streaming):
    put(CONTAINERS[name])
    assert answers(seeing, name, streaming=streaming) == ["cat", "dog"]


@pytest.mark.parametrize("streaming", [False, True])
def test_no_row_is_in_two_splits_or_the_wrong_one(seeing, here, streaming):
    put({"a.jsonl": [*table("no", split="test") * 1_100, *table("cat", split="train"), *table("none")]})
    report = report_of(seeing, "a.jsonl", prompt="Q", streaming=streaming)
    assert (list(report.answers), "line 1102: It names no split" in report.problems[0]) == (["cat"], True)
    put({"train.jsonl": table("cat", split="train"), "test.jsonl": table("no", split="test")})
    for rows, flags, message in (
        ("train.jsonl", {"eval_rows": "train.jsonl"}, "splits train, and not validation.*--eval_dataset_split"),
        ("test.jsonl", {}, "splits test, and not train"),
        (["train.jsonl", "test.jsonl"], {}, "test.jsonl is named as a test split"),
    ):
        with pytest.raises(MultiTokenError, match=message):
            report_of(seeing, rows, prompt="Q", streaming=streaming, **flags)


def test_a_misspelt_split_draws_a_warning(seeing, here, caplog):
    assert answers(seeing, [*table("cat", split="train"), *table("dog", split="trian")]) == ["cat"]
    assert "split trian are not read" in caplog.text


def test_class_folders(seeing, here):
    put({f"in/{name}/1.png": PHOTO for name in ("cafe\u0301", "train", "bus")} | {"other/2.png": PHOTO})
    (here / "in/bus/more").symlink_to(here / "other")
    (here / "other/loop").symlink_to(here / "in/bus")
    assert answers(seeing, "in") == ["bus", "bus", "café", "train"]
    put({f"folds/{fold}/{name}/1.png": PHOTO for fold in ("one", "two") for name in ("cat", "dog")})
    with pytest.raises(MultiTokenError, match="splits one, two"):
        answers(seeing, "folds")
    assert answers(seeing, "folds", dataset_split="two") == ["cat", "dog"]
    assert answers(seeing, "folds", answer_column="label") == ["one", "one", "two", "two"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Come in," he said.', "b"], None),
        (['"Come in.', "b", 'We left."'], None),
        (['"""Hi"", he said"', '"two\nlines"'], ['"Hi", he said', "two\nlines"]),
        (['"a, b"', "c"], ["a, b", "c"]),
    ],
)
def test_quotation_marks_in_a_tsv(seeing, here, cells, expected):
    put({"a.tsv": "path\tsentence\tvotes\n" + "".join(f"a.png\t{cell}\t2\n" for cell in cells)})
    assert answers(seeing, "a.tsv") == sorted(expected or cells)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,answer,category\na.png,cat,pets\nb.png,,pets\n", "line 3: It has nothing under answer"),
        (
            [{"file": "a.png", "answer": "cat", "label": "pets"}, {"file": "a.png", "label": "pets"}],
            "line 2.*under answer",
        ),
        (table("cat", float("nan")), "line 2: It has nothing under answer"),
        (table("cat", ["dog", None]), "line 2: answer must be a text"),
    ],
)
def test_a_missing_answer_is_a_bad_row(seeing, here, content, message):
    put({"rows": content})
    with pytest.raises(MultiTokenError, match=f"1 of 2 rows.*{message}"):
        answers(seeing, "rows")


def test_a_row_without_media_is_counted_and_named(seeing, here):
    put({"a.csv": "file,question,answer\na.png,Q,cat\n,Q,dog\n"})
    assert report_of(seeing, "a.csv").warnings == ["1 row(s) have no media, such as line 3."]


def test_a_documents_file_name_stands_for_its_text(lm, encoder, here):
    model = tiny.build(lm(), {"builder": "document", "encoder": encoder("bert")})
    put({"my notes.txt": "cat", "a.csv": "document,answer\nmy notes.txt,x\ncat,x\nsee the notes.txt,x\n"})
    named, typed, text = (row[0]["media"]["inputs"] for row in model.prepare("a.csv", prompt="Q")["spans"])
    assert named == typed != text


@pytest.mark.parametrize(
    ("text", "encoding"), [("„Spaß“", "cp1252"), ("€5", "cp1252"), ("кошка", "cp1251"), ("żółć", "cp1250")]
)
def test_text_that_is_not_unicode_is_refused_until_its_encoding_is_named(seeing, here, text, encoding):
    put({"a.csv": f"file,answer\na.png,{text}\n".encode(encoding)})
    with pytest.raises(MultiTokenError, match="line 2 is not valid.*--encoding"):
        answers(seeing, "a.csv")
    assert answers(seeing, "a.csv", encoding=encoding) == [text]


def test_missing_files_are_sought_where_the_message_says(seeing, here):
    put({"set/notes/rows.jsonl": [{"file": "c.png", "answer": "cat"}], "set/pictures/c.png": PHOTO})
    with pytest.raises(MultiTokenError, match=f"sought in {here}/set/notes. .*--media_root"):
        answers(seeing, "set/notes/rows.jsonl")
    assert answers(seeing, "set/notes/rows.jsonl", media_root="set/pictures") == ["cat"]


def test_an_archive_that_unpacks_past_the_limit_is_refused(seeing, here, monkeypatch):
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 10_000)
    put({"a.jsonl.gz": gzip.compress(LINES * 1_000)})
    with pytest.raises(MultiTokenError, match="unpacks to more than 10,000 bytes"):
        answers(seeing, "a.jsonl.gz")


def test_check_data_and_training_show_rows_and_overlap(trained, recipe, here, capsys, caplog):
    put(
        {
            "held.jsonl": [
                tiny.row("<image> What is this?", "red", images=["a.png"]),
                tiny.row("<image>?", "x", images=["b.png"]),
                tiny.row("?", "y"),
            ]
        }
    )
    flags = [
        "--model_lora_path",
        str(trained),
        "--dataset_path",
        recipe["dataset_path"],
        "--eval_dataset_path",
        "held.jsonl",
    ]
    assert main(["check-data", *flags, "--show", "1", "--output_json", "out.json"]) == 0
    written, printed = json.loads((here / "out.json").read_text()), capsys.readouterr().out
    text = "<|im_start|>user\n<image> What is this?<|im_end|>\n<|im_start|>assistant\nred<|im_end|>\n"
    assert (written["rows"], written["good"]) == (9, 9)
    assert written["examples"] == [{"row": "line 1", "text": text, "learned": ["red<|im_end|>"], "media_tokens": [4]}]
    assert main(["train", *flags, "--max_steps", "1", "--output_dir", "out"]) == 0
    assert "'red low' (1)" in printed
    for output in (printed, caplog.text):
        assert "| [[red<|im_end|>]]" in output
        assert "1 also occur in the training rows, and 2 have media that do" in output


def two_in_a_zip():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", LINES)
        archive.writestr("b.jsonl", LINES)
    return file.getvalue()


@pytest.mark.parametrize(
    ("given", "contents", "message"),
    [
        ("r.xlsx", {"r.xlsx": two_in_a_zip()}, "it is a workbook"),
        ("r.zip", {"r.zip": two_in_a_zip()}, "an archive of 2 files"),
        ("r.json", {"r.json": "7"}, "must hold a list of rows"),
        ("r.json", {"r.json": json.dumps({**COCO, "annotations": [{"image_id": 1}]})}, "has no caption"),
        ("r.json", {"r.json": json.dumps({**COCO, "images": [{"id": 2}]})}, "image_id 1, which is not among"),
        ("none-*.jsonl", {}, "no file matches it"),
        ("d", {"d/cats.jsonl": LINES, "d/dogs.jsonl": LINES}, "not shards of one dataset"),
        ("*.jsonl", {"train.jsonl": LINES, "test.jsonl": LINES, "more.jsonl": LINES}, "more.jsonl names no split"),
        ("d", {"d/only/a.png": PHOTO}, "It needs one folder for each answer"),
        ("d", {"d/train/a.png": PHOTO, "d/test/a.png": PHOTO}, "its folders are splits, with no answers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_dataset_is_refused_with_its_cause(seeing, here, given, contents, message):
    put(contents)
    with pytest.raises(MultiTokenError, match=message):
        answers(seeing, given)
