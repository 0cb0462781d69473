import json
import random
import shutil

import datasets
import pytest
import tiny
from row_tools import damaged

from multi_token.cli.main import main
from multi_token.data import checks
from multi_token.data.dataset import Conversations
from multi_token.data.splits import TRAIN_SPLITS
from multi_token.errors import MultiTokenError
from multi_token.loading import language_model
from multi_token.settings.data import DataSettings

PAIRS = [("in/a.png", "007"), ("in/b.png", "café, crème")]
OURS = [tiny.row("<image> What?", answer, images=[file]) for file, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OURS)
CSV = 'file,answer\nin/a.png,007\nin/b.png,"café, crème"\n'


def lines(make):
    return "".join(json.dumps(make(file, answer)) + "\n" for file, answer in PAIRS).encode()


FILES = {
    "bom_crlf.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "windows.jsonl": JSONL.replace("in/", "in\\\\").encode(),
    "case.jsonl": JSONL.replace('"user"', '"User"').replace('"role"', '"Role"').replace("images", "Images").encode(),
    "list.json": json.dumps(OURS, indent=2).encode(),
    "lines.json": JSONL.encode(),
    "single.jsonl": lines(lambda file, answer: tiny.row("<image> What?", answer, images=file)),
    "llava.jsonl": lines(
        lambda file, answer: {
            "image": file,
            "conversations": [{"from": "human", "value": "<image> What?"}, {"from": "gpt", "value": answer}],
        }
    ),
    "parts.jsonl": lines(
        lambda file, answer: tiny.row(
            [{"type": "image_url", "image_url": {"url": file}}, {"type": "text", "text": " What?"}], answer
        )
    ),
    "bare_parts.jsonl": lines(
        lambda file, answer: tiny.row([{"type": "image"}, {"type": "text", "text": " What?"}], answer, images=[file])
    ),
    "plain.jsonl": lines(lambda file, answer: {"image": file, "label": answer}),
    "clean.csv": CSV.encode(),
    "excel.csv": "sep=;\r\nMy photos;\r\n;\r\nFile;Answer;\r\nin\\a.png;007;\r\n\r\nin\\b.png;café, crème;\r\n".encode(
        "utf-8-sig"
    ),
    "unicode.tsv": "File Name\tLabel\nin/a.png\t007\nin/b.png\tcafé, crème\n".encode("utf-16"),
    "spaced.csv": b"\xef\xbb\xbf" + CSV.replace("png,", "png , ").replace("\n", "\r").encode(),
    "splits.csv": 'file,answer,split\nin/a.png,007,train\nin/a.png,no,test\nin/b.png,"café, crème",Train\n'.encode(),
}


@pytest.fixture(scope="module")
def processor(lm, senses):
    return tiny.build(lm(), senses[1]).processor


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(tiny.png("red"))
    (tmp_path / "in/b.png").write_bytes(tiny.png("blue", format="JPEG"))
    return tmp_path


@pytest.fixture
def check(processor, folder):
    def run(name, content=None, max_length=None, **settings):
        if content is not None:
            (folder / name).write_bytes(content)
        table = DataSettings.parse({"prompt": "What?", **settings})
        limited = processor.with_context(max_length)
        return checks.check(Conversations(str(folder / name), limited, table, usual_splits=TRAIN_SPLITS))

    return run


@pytest.fixture
def clean(check):
    report = check("clean.jsonl", JSONL.encode())
    assert (report.good, report.items) == ([0, 1], {"image": 2})
    return report


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_equals_a_clean_one(check, clean, name):
    assert check(name, FILES[name]).__dict__ == {**clean.__dict__, "name": clean.name.replace("clean.jsonl", name)}


def test_arrow_parquet_and_class_folders_equal_a_clean_file(check, clean, folder):
    datasets.Dataset.from_list([{**row, "images": [str(folder / row["images"][0])]} for row in OURS]).save_to_disk(
        folder / "saved"
    )
    table = datasets.Dataset.from_dict(
        {"image": [{"bytes": (folder / file).read_bytes(), "path": None} for file, _ in PAIRS], "label": [0, 1]},
        datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=[answer for _, answer in PAIRS])),
    )
    table.to_parquet(folder / "table.parquet")
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(folder / "split")
    for file, answer in PAIRS:
        (folder / "classes" / answer).mkdir(parents=True)
        shutil.copy(folder / file, folder / "classes" / answer)
        (folder / "classes" / answer / ".DS_Store").write_bytes(b"x")
    for name in ("saved", "table.parquet", "split", "classes"):
        assert check(name).digests == clean.digests, name


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_id_with_an_audio_column_is_read_undecoded(lm, senses, tmp_path, monkeypatch, streaming):
    """`datasets` resolves an id to a repository's layout in the same way for a folder, which stands in for the hub."""
    (tmp_path / "repo").mkdir()
    table = datasets.Dataset.from_dict({"audio": [{"bytes": tiny.wav(), "path": "a.wav"}], "sentence": ["low"]})
    table.cast_column("audio", datasets.Audio()).to_parquet(tmp_path / "repo/train.parquet")
    for name in ("load_dataset", "get_dataset_split_names"):
        real = getattr(datasets, name)
        monkeypatch.setattr(
            datasets, name, lambda _, *args, real=real, **options: real(str(tmp_path / "repo"), *args, **options)
        )
    processor, settings = tiny.build(lm(), senses[0]).processor, DataSettings.parse({"prompt": "What?"})
    report = checks.check(
        Conversations("owner/clips", processor, settings, usual_splits=TRAIN_SPLITS, streaming=streaming)
    )
    assert (report.problems, report.items) == ([], {"audio_whisper": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "file,label,caption\nin/a.png,x,y\n", "line 2.*label and caption.*--answer_column"),
        ("a.csv", "file,answer\nin/a.png,one, two\n", "line 2.*3 cells under 2"),
        ("a.csv", 'file,answer\nin/a.png,"one\nin/b.png,two\n', "line 2.*quoted cell"),
        ("a.csv", "in/a.png,one\n", "no header row"),
        ("a.csv", "file,answer,answer\n", "answer appears twice"),
        ("a.csv", "file,answer\n,one\n", "line 2.*names no file"),
        ("a.csv", "file,answer,split\nin/a.png,x,a\nin/a.png,x,b\n", "--dataset_split"),
        ("a.jsonl", JSONL + '{"messages": [}\n', "line 3.*not valid JSON"),
        ("a.jsonl", JSONL + json.dumps({"id": "x7", **tiny.row("What?")}), r"line 3 \(id x7\).*no assistant text"),
        ("a.jsonl", json.dumps(tiny.row("<speech>", "x", speech_audios=["a.wav"])), "speech_audios, which no modality"),
        ("a.jsonl", json.dumps(tiny.row("<image>", "x", images=["gone.png"])), "gone.png.*no such file"),
        ("a.json", "[" * 5_000, "nested more than"),
        ("a.jsonl", "\n", "empty"),
    ],
)
def test_a_bad_or_ambiguous_file_gets_its_cause(check, name, content, message):
    with pytest.raises(MultiTokenError, match=message):
        check(name, content.encode()).enforce(0)


def test_a_row_whose_limit_ends_inside_a_span_is_refused_not_cut(check):
    row = {"id": "two", **tiny.row("<image><image>", "x", images=["in/a.png", "in/b.png"])}
    assert "(id two): It has 21 tokens" in check("a.jsonl", json.dumps(row).encode(), max_length=9).problems[0]


def test_bad_rows_are_skipped_only_within_the_budget(check, folder, caplog):
    (folder / "in/half.png").write_bytes(tiny.png(size=(200, 200), format="JPEG")[:700])
    report = check("a.csv", ("file,answer\n" + "in/a.png,x\n" * 19 + "in/half.png,x\n").encode())
    with pytest.raises(MultiTokenError, match="1 of 20 rows.*line 21.*half.png.*damaged"):
        report.enforce(0.01)
    report.enforce(0.05)
    assert "Skipping 1 bad rows of 20" in caplog.text
    with pytest.raises(MultiTokenError, match="All 3 rows are bad"):
        check("b.csv", ("file,answer\n" + "in/half.png,x\n" * 3).encode()).enforce(100)


@pytest.mark.slow
def test_damaged_datasets_give_a_report_or_our_own_error(check, folder):
    datasets.Dataset.from_list(OURS).to_parquet(folder / "rows.parquet")
    chooser, outcomes = random.Random(0), set()
    for name, content in {**FILES, "rows.parquet": (folder / "rows.parquet").read_bytes()}.items():
        for attempt in range(25):
            try:
                outcomes.add(bool(check(f"{attempt}{name}", damaged(content, chooser)).problems))
            except MultiTokenError as error:
                assert name in str(error)
                outcomes.add("refused")
    assert outcomes == {True, False, "refused"}


def test_check_data_reports_without_the_lms_weights(lm, encoder, folder, capsys, monkeypatch):
    monkeypatch.setattr(language_model, "load_base", lambda *_: pytest.fail("the LM was loaded"))
    (folder / "a.jsonl").write_text(JSONL + "{oops}\n")
    flags = ["--model_name_or_path", lm(), "--modality-builder", "image", "--encoder_name_or_path", encoder("clip")]
    assert main(["check-data", *flags, "--dataset_path", str(folder / "a.jsonl")]) == 1
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("3 rows, 2 good, 1 bad", "image: 2 items", "tokens a row", "line 3"))
