import functools
import gc
import os
import random
import shutil
from pathlib import Path

# torch and transformers read these as they are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tiny models gain nothing from threads, and workers share the cores.
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.pop("CI", None)  # With it, transformers' log would mix with ours in `caplog`.

import numpy as np
import pytest
import soundfile
import tiny
import torch
from filelock import FileLock
from row_tools import put
from tiny import train
from transformers import set_seed

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


def pytest_configure():
    gc.set_threshold(100_000)


def pytest_runtest_setup():
    """What is alive between tests is mostly the libraries', which every collection would otherwise walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, fill)` gives a folder that only the first of the workers to ask has had to `fill`."""
    base = tmp_path_factory.getbasetemp()
    root = Path(os.getenv("MULTI_TOKEN_TEST_FIXTURES") or (base.parent if os.getenv("PYTEST_XDIST_WORKER") else base))

    def folder_of(name, fill):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"), torch.random.fork_rng(devices=[]):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    folder_of.root = root
    return folder_of


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["MULTI_TOKEN_CACHE"] = str(tmp_path_factory.mktemp("features"))


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Neither random weights nor sampled answers depend on chance, or on which tests ran before."""
    set_seed(0)
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "legacy").is_dir():
        pytest.skip("the reference data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def lm(once):
    return lambda family="llama": str(once(family, lambda folder: tiny.make_lm(folder, family)))


@pytest.fixture(scope="session")
def encoder(once):
    return lambda kind: str(once(kind, lambda folder: tiny.make_encoder(folder, kind)))


@pytest.fixture(scope="session")
def senses(encoder):
    return [
        {"builder": "audio_whisper", "encoder": encoder("whisper")},
        {"builder": "image", "encoder": encoder("clip"), "tokens": 4},
    ]


@pytest.fixture
def model(lm, senses):
    return tiny.build(lm(), *senses)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Media files, and train.jsonl with rows of a photo, a clip, both and neither."""
    folder = tmp_path_factory.mktemp("data")
    rows = []
    for colour in ("red", "blue"):
        (folder / f"{colour}.png").write_bytes(tiny.png(colour))
        rows.append(tiny.row("<image> What is this?", colour, images=[f"{colour}.png"]))
    for name, pitch, seconds in (("high", 2000, 0.3), ("low", 200, 0.7)):
        (folder / f"{name}.wav").write_bytes(tiny.wav(pitch, seconds))
        rows.append(tiny.row("What is this? <speech>", name, speech_audios=[f"{name}.wav"]))
    rows.append(tiny.row("<image><speech>", "red low", images=["red.png"], speech_audios=["low.wav"]))
    rows.append(tiny.row("What is this?", "this <sensor>"))
    tiny.write_jsonl(folder / "train.jsonl", rows)
    return folder


@pytest.fixture(scope="session")
def recipe(lm, senses, data):
    return {
        "model_name_or_path": lm(),
        "modalities": senses,
        "dataset_path": str(data / "train.jsonl"),
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "warmup_steps": 0,
        "disable_tqdm": True,
    }


@pytest.fixture(scope="session")
def trained(recipe, once):
    """A LoRA checkpoint that has learned the six rows by heart."""
    settings = {"max_steps": 150, "per_device_train_batch_size": 6, "learning_rate": 1e-2, "logging_steps": 50}
    return once("trained", lambda folder: train({**recipe, **settings, "use_cpu": True, "output_dir": folder}))


@pytest.fixture(scope="session")
def llama_server():
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp's llama-server is not on the PATH")
    return program


@pytest.fixture(scope="module")
def launch():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        start = functools.cache(
            lambda *more: playwright.chromium.launch(executable_path=chromium, args=[*QUIET, *MICROPHONE, *more])
        )
        start.options = {"executable_path": chromium, "args": QUIET}
        yield start


@pytest.fixture
def page(launch):
    """It must raise nothing, and fetch nothing from elsewhere."""
    with launch().new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults, fetched = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
    assert not faults
    assert all(url.startswith(("http://127.0.0.1:", "blob:", "data:", "file:")) for url in fetched)


@pytest.fixture(scope="module")
def seeing(lm, senses):
    return tiny.build(lm(), senses[1])


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put({"a.png": tiny.png("red"), "b.png": tiny.png("blue"), "a.wav": tiny.wav(), "a.mp4": tiny.video(50)})
    soundfile.write("talk.wav", np.concatenate([tiny.tone(200, 2), tiny.tone(900, 2)]), 16_000)
    return tmp_path


@pytest.fixture
def run(recipe, tmp_path):
    return lambda name="out", **settings: train({**recipe, "output_dir": str(tmp_path / name), **settings})
