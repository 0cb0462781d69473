"""scripts/prepare_data.py, on small archives in each publisher's layout."""

import io
import json
import os
import runpy
import tarfile
import zipfile

import av
import numpy as np
import pytest
import tiny

import multi_token

main = runpy.run_path(str(tiny.ROOT / "scripts/prepare_data.py"))["main"]
JPEG = tiny.png(format="JPEG")


def npy(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def grid_video(frames):
    with av.open(file := io.BytesIO(), "w", format="mpeg") as container:
        stream = container.add_stream("mpeg1video", rate=25, width=360, height=288)
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((288, 360, 3), np.uint8), format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


WATCH = {"X": [np.random.default_rng(n).normal(size=(300, 6)) for n in (0, 1)], "y": np.array([1, 0])}
WATCH |= {"subject": np.array([2, 9]), "y_labels": ["PEN", "ABD"]}
ALIGNMENT = b"0 9000 sil\r\n9000 12000 bin\r\n12000 16000 two\r\n"
# Name -> the archive's files, the modality, and the answers.
DOWNLOADS = {
    "digits": (
        {"fsdd/recordings/7_theo_4.wav": tiny.wav(), "fsdd/recordings/0_theo_5.wav": tiny.wav(99), "fsdd/a.py": b""},
        ("speech", "whisper"),
        ["zero", "seven"],
    ),
    "flowers": (
        {
            "f/roses/1.jpg": JPEG,
            "f/daisy/2.jpg": JPEG,
            "f/daisy/._2.jpg": b"",
            "f/LICENSE.txt": b"roses/1.jpg CC-BY by A - x\ndaisy/2.jpg CC-BY by A - x",
        },
        ("image", "clip"),
        ["daisy", "rose"],
    ),
    "eurosat": (
        {"E/SeaLake/SeaLake_1.jpg": JPEG, "E/AnnualCrop/AnnualCrop_1.jpg": JPEG},
        ("image", "clip"),
        ["annual crop", "sea or lake"],
    ),
    "exercises": (
        {"seglearn/data/watch_dataset.npy": npy(WATCH)},
        ("signal", None),
        ["abduction"] * 2 + ["pendulum"] * 2,
    ),
    "lips": (
        {"s1/a.mpg": grid_video(25), "s1/b.mpg": grid_video(5), "al/s1/a.align": ALIGNMENT, "al/s1/b.align": ALIGNMENT},
        ("video", "clip"),
        ["two"],
    ),
    "receipts": (
        {"2/X1.jpg": JPEG, "1/X1.txt": b"1,2,TOTAL", "2/X1.txt": b'{"company": "SHOP", "total": "RM9.00", "date": ""}'},
        ("image", "clip"),
        ["SHOP", "9.00"],
    ),
    "sentences": (
        {
            "bdl/etc/txt.done.data": b'( arctic_a0001 "Hello, Tom." )\n',
            "bdl/wav/arctic_a0001.wav": tiny.wav(),
            "Libri/1/2/1-2.trans.txt": b"1-2-0 GOOD DAY\n",
            "Libri/1/2/1-2-0.flac": tiny.wav(format="FLAC"),
        },
        ("speech", "whisper"),
        ["GOOD DAY", "Hello, Tom."],
    ),
}


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in files.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return str(path)


@pytest.mark.parametrize("name", DOWNLOADS)
def test_each_download_becomes_rows_that_train(lm, encoder, tmp_path, name):
    files, (builder, kind), answers = DOWNLOADS[name]
    for suffix in ("zip", "tgz"):
        main([name, pack(tmp_path / f"download.{suffix}", files), "--data", str(tmp_path / suffix)])
        lines = [line for split in ("train", "test") for line in (tmp_path / suffix / name / f"{split}.jsonl").open()]
        rows = list(map(json.loads, lines))
        found = [row["messages"][1]["content"] for row in rows]
        assert found == answers if name in ("digits", "exercises") else sorted(found) == sorted(answers)
    model = {"model_name_or_path": lm(), "modalities": [{"builder": builder, "encoder": kind and encoder(kind)}]}
    (report,) = multi_token.check_data(rows=rows, media_root=tmp_path / "tgz" / name, **model)
    assert (report.problems, report.rows) == ([], len(answers))


def test_a_wrong_download_and_a_pickle_that_would_run_code_are_refused(tmp_path):
    archive = pack(tmp_path / "a.zip", {"watch_dataset.npy": npy({"X": os.getcwd})})
    for name, message in (("digits", "nothing of digits"), ("exercises", "which is no array")):
        with pytest.raises(SystemExit, match=message):
            main([name, archive, "--data", str(tmp_path)])
