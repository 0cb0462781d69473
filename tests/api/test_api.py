"""The library, as someone in a notebook uses it."""

import copy
import gc
import inspect
import json
import logging
import pickle
import re
import runpy
import shutil
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas
import pydantic
import pytest
import tiny
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from PIL import Image
from serving_tools import data_uri, post
from training_tools import SGD, count_steps, weights

import multi_token
from multi_token import MultiTokenError
from multi_token.cli import spoken_digits
from multi_token.cli.main import main
from multi_token.inference.frontend import frontend_of
from multi_token.inference.model_runner import ModelRunner

ROWS = [
    tiny.row("<image> What is this?", colour, images=[Image.new("RGB", (40, 30), colour)]) for colour in ("red", "blue")
]
QUESTIONS = [{**row, "messages": row["messages"][:1]} for row in ROWS]
CLIP = tiny.row("<speech>", "a longer answer", speech_audios=[(tiny.tone(), 16_000)])
QUICK = {"max_steps": 3, "warmup_steps": 0, "learning_rate": 1e-2, "disable_tqdm": True}


def ask(model, row=ROWS[0], **options):
    return model.chat(row["messages"][:1], images=row["images"], **{"max_new_tokens": 8, **options})


def legible(text):
    """A random model writes bytes that are not text."""
    return "".join(text.replace("\ufffd", "").split())


def generated(model, row=QUESTIONS[0]):
    batch = model.prepare([row])
    ids = model.generate(**batch, max_new_tokens=8)[0, batch["input_ids"].shape[1] :]
    return legible(model.processor.prompt_builder.decode(ids.tolist()))


def assert_reloads(model, folder, **tolerance):
    model.save_pretrained(folder)
    tolerance = {"atol": 1e-4, "rtol": 1e-4, **tolerance}
    torch.testing.assert_close(
        tiny.logits_of(multi_token.load(folder), ROWS[0]), tiny.logits_of(model.eval(), ROWS[0]).float(), **tolerance
    )


@pytest.mark.slow
def test_the_manuals_code_runs_as_written(tmp_path, monkeypatch, capsys):
    root = tiny.ROOT
    blocks = re.findall(r"```python\n(.*?)```", (root / "docs/python.md").read_text(), re.S)
    assert len(blocks[0].splitlines()) < 25
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks), names := {})
    assert names["scores"]["exact_match"] == 1
    assert {"1.0 blue", "red"} <= set(capsys.readouterr().out.splitlines())
    assert multi_token.load("stock").modalities.keys() == {"image"}


@pytest.mark.slow
def test_the_readmes_code_prints_what_the_readme_shows(tmp_path, monkeypatch, capsys):
    code, shown = re.findall(r"```(?:python|text)\n(.*?)```", (tiny.ROOT / "README.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(spoken_digits._TAKES, "train", 5)
    monkeypatch.setitem(spoken_digits._TAKES, "test", 1)
    exec(code, {})
    assert capsys.readouterr().out.endswith(shown)


def test_every_public_name_documents_its_arguments_and_has_an_example():
    methods = ("chat", "stream", "predict", "prepare", "generate", "tokenizer", "modalities", "save_pretrained")
    public = [getattr(multi_token, name) for name in multi_token.__all__]
    for member in [*public, *(getattr(multi_token.Model, name) for name in methods)]:
        assert "Example:" in member.__doc__, member
        parameters = inspect.signature(member).parameters if inspect.isfunction(member) else {}
        for name in {name for name, parameter in parameters.items() if parameter.default is not ...} - {"self"}:
            assert re.search(rf"\b{name}\b[\w*, ]*:", member.__doc__), (member, name)


def test_the_reference_and_the_typed_keywords_are_up_to_date():
    script = runpy.run_path(str(tiny.ROOT / "scripts/generate_reference.py"))
    for path, make in script["FILES"].items():
        assert path.read_text() == make(), "Run scripts/generate_reference.py."
    assert inspect.signature(multi_token.train).parameters["lora_r"].annotation is int


def test_print_says_what_it_takes_and_what_learns(model, trained):
    assert re.search(
        r"LM: .*32 bits on cpu, frozen\n.*<speech> with speech_audios.*parameters learn\n.*<image>", str(model)
    )
    assert "learn" not in str(multi_token.load(trained))
    assert re.search("with LoRA.*parameters learn", str(multi_token.load(trained, trainable=True)))


def test_training_in_place_is_the_commands_training(trained, recipe, tmp_path):
    flags = {key: value for key, value in recipe.items() if key not in ("model_name_or_path", "modalities")}
    by_flags, model = (
        multi_token.train(trained, **flags, **SGD, output_dir=tmp_path / "flags"),
        multi_token.load(trained),
    )
    in_place = multi_token.train(model, **flags, **SGD, output_dir=tmp_path / "place")
    assert (in_place.model is model, in_place.steps) == (True, 4)
    torch.testing.assert_close(weights(in_place.output_dir), weights(by_flags.output_dir))


def test_every_way_of_asking_gives_the_same_answer(trained, tmp_path):
    model, options = multi_token.load(trained), {"temperature": 3, "seed": 5, "max_new_tokens": 12, "top_k": 50}
    answer = ask(model, **options)
    assert answer != ask(model)
    assert "".join(model.stream(QUESTIONS[0]["messages"], images=ROWS[0]["images"], **options)) == answer
    assert [one.text for one in model.predict(ROWS * 3, **options, batch_size=4)][::2] == [answer] * 3
    multi_token.evaluate(model, ROWS[:1], **options, predictions_path=tmp_path / "answers.jsonl")
    assert json.loads((tmp_path / "answers.jsonl").read_text())["prediction"] == answer
    with multi_token.serve(model, block=False, port=0) as server:
        request = {**QUESTIONS[0], "images": [data_uri(tiny.png())], **options}
        assert post(server, "/generate", request)[1]["output"] == answer
        with pytest.raises(MultiTokenError, match="server is running"):
            multi_token.train(model, ROWS)
    assert frontend_of(model).engine.name == "batching"
    multi_token.train(model, ROWS, **QUICK)


def test_evaluate_gives_what_the_command_prints(trained, recipe, capsys):
    assert main(["evaluate", "--model_lora_path", str(trained), "--dataset_path", recipe["dataset_path"]]) == 0
    model = multi_token.load(trained, merge_adapter=False)  # As the command does, which then rounds in the same way.
    assert json.loads(capsys.readouterr().out) == multi_token.evaluate(model, recipe["dataset_path"])


def test_a_pydantic_class_is_a_response_format(model):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        red: bool

    assert isinstance(Verdict.model_validate_json(ask(model, response_format=Verdict, max_new_tokens=30)).red, bool)


def test_media_in_memory_are_the_media_in_files(model, data):
    def logits(rows):
        return model(**model.prepare(rows, prompt="<image><speech>")).logits

    expected = logits([{"image": data / "red.png", "audio": data / "low.wav", "answer": "red"}])
    photo, (samples, rate) = Image.open(data / "red.png"), tiny.soundfile.read(data / "low.wav", dtype="float32")
    pixels = np.array(photo)
    images = [
        photo,
        pixels,
        pixels / 255,
        torch.tensor(pixels).permute(2, 0, 1),
        torch.tensor(pixels).permute(2, 0, 1) / 255,
    ]
    clips = [
        (samples, rate),
        (torch.tensor(samples)[None], rate),
        {"array": torch.tensor(samples), "sampling_rate": rate},
    ]
    rows = [{"image": image, "audio": clip, "answer": "red"} for image, clip in zip(images, clips * 2, strict=False)]
    table = datasets.Dataset.from_dict(
        {"image": [photo], "audio": [{"bytes": tiny.wav(200, 0.7), "path": None}], "label": [1]}
    )
    table = table.cast_column("audio", datasets.Audio()).cast_column("label", datasets.ClassLabel(names=["no", "red"]))
    for given in [*([row] for row in rows), table, table.with_format("torch"), pandas.DataFrame(rows[:1])]:
        torch.testing.assert_close(logits(given), expected)


@pytest.mark.parametrize(
    "loading", [{}, {"merge_adapter": False}, {"load_bits": 8}, {"load_bits": 16}, {"load_bits": 4}]
)
@pytest.mark.slow
def test_a_chat_changes_nothing_that_follows(trained, tmp_path, loading):
    results = []
    for chats in (False, True):
        model, folder = multi_token.load(trained, **loading), tmp_path / str(chats)
        if chats:
            assert ask(model) == "red"
        assert generated(model) == "red"
        model.save_pretrained(folder / "saved")
        multi_token.train(model, ROWS, **QUICK, output_dir=folder / "run")
        results.append([weights(folder / "saved"), weights(folder / "run"), tiny.logits_of(model, ROWS[0])])
    torch.testing.assert_close(*results, atol=0, rtol=0)
    torch.testing.assert_close(results[0][0], weights(trained), atol=0, rtol=0)


@pytest.mark.parametrize(
    "flags", [{}, {"pretrain_projectors": True}, {"lora_enable": False, "gradient_checkpointing": True}]
)
def test_after_training_chat_and_a_save_have_the_new_weights(model, tmp_path, flags):
    before = generated(model)
    ask(model)
    for _ in range(2):
        multi_token.train(model, [*ROWS, CLIP], **{**QUICK, "max_steps": 10}, **flags)
        assert before != legible(ask(model)) == generated(model)
        assert_reloads(model, tmp_path)
    assert not model.training


@pytest.mark.parametrize("part", ["projector", "lm", "adapter", "behind autograd's back"])
def test_a_change_by_hand_reaches_chat_and_the_save(model, tmp_path, part):
    before = generated(model)
    ask(model)
    if part == "adapter":
        model.lm = get_peft_model(model.lm, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    else:
        for weight in (model.projectors if part == "projector" else model.lm.model.layers).parameters():
            (weight.data if "back" in part else weight.detach()).add_(torch.randn_like(weight) / 3)
    assert before != legible(ask(model)) == generated(model)
    assert_reloads(model, tmp_path)


def test_a_save_is_whole_or_raises(trained, lm, tmp_path, tmp_path_factory):
    model = multi_token.load(trained, load_bits=8)
    with pytest.raises(MultiTokenError, match="packed for speed"):
        model.lm.save_pretrained(tmp_path / "lm")
    (tmp_path / "README.md").write_text("mine")
    base = shutil.copytree(lm(), tmp_path_factory.mktemp("copy") / "base")
    for folder, message in ((tmp_path, "README.md, which would be replaced"), (base, "config.json, which would be")):
        with pytest.raises(MultiTokenError, match=message):
            model.save_pretrained(folder)
    model.get_input_embeddings().weight.data += 1
    with pytest.raises(MultiTokenError, match="loaded in 8 bits and then changed"):
        model.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_sense_is_added_to_a_checkpoint_and_only_it_learns(trained, tmp_path):
    with pytest.raises(MultiTokenError, match="its size"):
        multi_token.create(trained, "vector")
    model = multi_token.create(trained, [{"builder": "vector", "size": 2}])
    assert {name.split(".")[1] for name, weight in model.named_parameters() if weight.requires_grad} == {"2"}
    multi_token.train(model, [tiny.row("<vector>", "low", vectors=[torch.ones(2)])], **QUICK)
    assert ask(model) == "red"
    assert_reloads(model, tmp_path)


@pytest.mark.slow
def test_a_batch_is_plain_data_for_workers_and_the_stock_trainer(model, tmp_path):
    rows = [*ROWS, CLIP, tiny.row("?", "no")]
    collator = pickle.dumps(model.prepare)
    assert b"_rebuild_parameter" not in collator
    loader = torch.utils.data.DataLoader(rows, 4, collate_fn=pickle.loads(collator), num_workers=1)
    (batch,) = loader
    assert batch.to("meta")["input_ids"].is_meta
    counts = (batch["labels"] != -100).sum(1)
    alone = torch.stack([model(**model.prepare([row])).loss for row in rows])
    torch.testing.assert_close(model(**batch).loss, (alone * counts).sum() / counts.sum())

    flags = {"max_steps": 6, "learning_rate": 1e-2, "save_steps": 3, "use_cpu": True, "disable_tqdm": True}
    arguments = tf.TrainingArguments(tmp_path, remove_unused_columns=False, dataloader_num_workers=1, **flags)
    trainer = tf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, data_collator=model.prepare)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    saved = multi_token.load(tmp_path / "checkpoint-6")
    torch.testing.assert_close(tiny.logits_of(saved, ROWS[0]), tiny.logits_of(model.eval(), ROWS[0]))
    assert ask(model) == ask(saved)
    with pytest.raises(MultiTokenError, match="remove_unused_columns=False"):
        tf.Trainer(
            model, tf.TrainingArguments(tmp_path, **flags), train_dataset=rows, data_collator=model.prepare
        ).train()


def test_threads_share_a_model_and_may_train(trained):
    model = multi_token.load(trained)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda row: ask(model, row), ROWS * 6)) == ["red", "blue"] * 6
        assert threads.submit(multi_token.train, model, ROWS, **QUICK).result().steps == 3


def test_logging_and_signal_handlers_are_left_as_they_were(lm, senses, tmp_path):
    def state():
        loggers = [
            logging.getLogger(name) for name in ("", "multi_token", "transformers", "datasets", "waitress.queue")
        ]
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, [(one.level, [(each, *each.filters) for each in one.handlers]) for one in loggers]

    tf.logging.set_verbosity_error()
    try:
        before, model = state(), tiny.build(lm(), *senses)
        multi_token.train(model, [*ROWS, CLIP], **QUICK, output_dir=tmp_path)
        multi_token.evaluate(tmp_path, ROWS, max_new_tokens=2)
        multi_token.serve(model, port=0, on_ready=lambda server: signal.raise_signal(signal.SIGTERM))
        assert state() == before
    finally:
        tf.logging.set_verbosity_warning()


def test_an_interrupted_answer_leaves_the_model_usable(trained, monkeypatch):
    model, real = multi_token.load(trained), ModelRunner.forward
    stream = model.stream("What is this?")
    assert "this <sensor>".startswith(next(stream))
    del stream

    def interrupted(runner, feeds):
        real(runner, feeds)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ModelRunner, "forward", interrupted)
        model.predict(ROWS * 20, batch_size=2)
    assert [ask(model, row) for row in ROWS] == ["red", "blue"]
    assert not frontend_of(model).engine.has_work()


def test_interrupted_training_leaves_a_usable_model_that_goes_on(lm, senses, tmp_path, monkeypatch):
    class CtrlC(tf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                signal.raise_signal(signal.SIGINT)

    model, flags = tiny.build(lm(), *senses), {**QUICK, "max_steps": 5}
    with pytest.raises(multi_token.TrainingInterrupted, match="step 2"):
        multi_token.train(model, [*ROWS, CLIP], **flags, output_dir=tmp_path / "stopped", callbacks=[CtrlC()])
    assert legible(ask(model)) == generated(model)
    steps = count_steps(monkeypatch)
    multi_token.train(model, [*ROWS, CLIP], **flags, output_dir=tmp_path / "stopped")
    assert steps == [2, 3, 4]
    multi_token.train(tiny.build(lm(), *senses), [*ROWS, CLIP], **flags, output_dir=tmp_path / "unbroken")
    torch.testing.assert_close(weights(tmp_path / "stopped"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


def test_a_model_that_has_answered_can_be_copied_and_is_freed(trained):
    model = multi_token.load(trained)
    assert ask(model) == ask(copy.deepcopy(model)) == "red"
    engine = weakref.ref(frontend_of(model).engine)
    del model
    gc.collect()
    assert engine() is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.chat("<image>", image=[tiny.png()]), "images"),
        (lambda model: model.predict(ROWS, temprature=1), "Did you mean temperature"),
        (lambda model: model.predict(ROWS[0]), r"write \[row\]"),
        (lambda model: model.prepare([ROWS[0], QUESTIONS[1]]), "row 2: It does not end in an answer"),
        (lambda model: model.generate(**model.prepare(ROWS)), "Leave the answers out"),
        (lambda model: multi_token.train(model, ROWS, max_step=1), "Did you mean --max_steps"),
        (lambda model: multi_token.train(model, ROWS, modality_builder="vector"), "describes a model"),
        (lambda model: multi_token.train(ROWS), "a model or a checkpoint first"),
        (lambda model: multi_token.evaluate(model, [*ROWS, tiny.row("<image>", "x")]), "row 3"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(model, call, message):
    with pytest.raises(MultiTokenError, match=message):
        call(model)
