import json
import math
import os
import shutil

import bitsandbytes
import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny import train
from torch.nn import functional
from training_tools import SGD, count_steps, history, weights

import multi_token
from multi_token.checkpoints import write
from multi_token.cli.main import main
from multi_token.errors import MultiTokenError
from multi_token.inputs.feature_cache import FeatureCache
from multi_token.modalities.image import Picture
from multi_token.training.sampling import EpochSampler
from multi_token.training.trainer import MultimodalTrainer


@pytest.mark.parametrize("family", ["mistral", "qwen", "gemma", "mixtral"])
@pytest.mark.slow
def test_any_family_learns_and_stops_by_changing_only_the_path(run, lm, data, family, caplog):
    settings = {
        "max_steps": 90,
        "per_device_train_batch_size": 6,
        "learning_rate": 1e-2,
        "model_cls": "MistralLMMForCausalLM",
    }
    model = multi_token.load(run(model_name_or_path=lm(family), **settings))
    assert type(model.lm).__name__.lower().startswith(family)
    assert ("whatever --model_cls says" in caplog.text) == (family != "mistral")
    assert model.chat("<image><speech>", images=[data / "red.png"], speech_audios=[data / "low.wav"]) == "red low"


def test_evaluate_scores_text_and_falls_with_shuffled_media(trained, data, tmp_path):
    rows = [
        tiny.row("<image> What is this?", f" {colour.upper()}!", images=[str(data / f"{colour}.png")])
        for colour in ("red", "blue") * 10
    ]
    flags = ["--model_lora_path", trained, "--dataset_path", tiny.write_jsonl(tmp_path / "rows.jsonl", rows)]
    flags += [
        "--output_json",
        tmp_path / "scores.json",
        "--predictions_path",
        tmp_path / "answers.jsonl",
        "--batch-size",
        3,
    ]
    assert main(["evaluate", *map(str, flags)]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["rows"], scores["exact_match"], scores["wer"]) == (20, 1, 0)
    assert scores["shuffled"]["exact_match"] < 0.8
    assert [json.loads(line)["prediction"] for line in (tmp_path / "answers.jsonl").open()] == ["red", "blue"] * 10


def test_a_run_from_a_checkpoint_starts_at_its_loss(run, recipe, tmp_path):
    first = run("first", learning_rate=1e-2)
    main(
        [
            "evaluate",
            "--model_lora_path",
            str(first),
            "--dataset_path",
            recipe["dataset_path"],
            "--output_json",
            str(tmp_path / "s.json"),
            "--max_new_tokens",
            "1",
        ]
    )
    second = run("second", model_lora_path=str(first), max_steps=1, per_device_train_batch_size=6, logging_steps=1)
    assert history(second)[0] == pytest.approx(json.loads((tmp_path / "s.json").read_text())["loss"], abs=1e-3)


@pytest.mark.slow
def test_adding_a_sense_leaves_old_answers_exactly_the_same(trained, tmp_path):
    rows = [tiny.row("<vector>", answer, vectors=[vector]) for answer, vector in (("red", [1, 0]), ("blue", [0, 1]))]
    settings = {
        "modality_builder": "vector",
        "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        "learning_rate": 1e-2,
    }
    before, after = (
        multi_token.load(trained),
        multi_token.load(
            train({**settings, "model_lora_path": str(trained), "max_steps": 80, "output_dir": str(tmp_path / "out")})
        ),
    )
    old = tiny.row("<image><speech>", images=[tiny.png()], speech_audios=[tiny.wav()])
    assert torch.equal(tiny.logits_of(after, old), tiny.logits_of(before, old))
    assert [after.chat("<vector>", vectors=row["vectors"]) for row in rows] == ["red", "blue"]


@pytest.mark.slow
def test_projectors_and_lora_have_a_learning_rate_each(run):
    still = weights(run("still", **{**SGD, "learning_rate": 1e-20}))
    for name, rates in (("lora_B", (0.1, 1e-20)), ("mlps", (1e-20, 0.1))):
        moved = weights(run(name, **{**SGD, "learning_rate": rates[0], "projector_learning_rate": rates[1]}))
        changed = [key for key in still if not torch.allclose(still[key], moved[key])]
        assert any(name in key for key in changed)
        assert all(("lora" in key) == (name == "lora_B") for key in changed)


def test_accumulation_weighs_every_answer_token_the_same(run, data, tmp_path):
    rows = [
        tiny.row("<image>", "x", images=[str(data / "red.png")]),
        tiny.row("<speech>", "x" * 50, speech_audios=[str(data / "low.wav")]),
    ]
    settings = {**SGD, "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "max_steps": 2}
    together = weights(run("together", **settings))
    apart = weights(run("apart", **settings, per_device_train_batch_size=1, gradient_accumulation_steps=2))
    torch.testing.assert_close(apart, together, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.slow
def test_ways_to_save_time_or_memory_change_no_weight(run, frozen):
    """At a batch size of 1 one of the batches has no media, and with the LM frozen nothing else to learn."""
    settings = {**SGD, "pretrain_projectors": frozen, "per_device_train_batch_size": 1 if frozen else 6, "max_steps": 6}
    plain = weights(run("plain", **settings))
    ways = {"gradient_checkpointing": True, "packing": False, "feature_cache": False, "dataloader_num_workers": 2}
    found = {flag: weights(run(flag, **settings, **{flag: value})) for flag, value in ways.items()}
    torch.testing.assert_close(found, dict.fromkeys(ways, plain), atol=1e-4, rtol=1e-3)
    start = weights(run("start", **{**settings, "learning_rate": 1e-20}))
    assert all(not torch.equal(plain[key], start[key]) for key in plain if "mlps" in key)


@pytest.mark.parametrize(
    "settings", [{"bits": 4}, {"bits": 8}, {"bf16": True}, {"lora_enable": False}, {"streaming": True}]
)
@pytest.mark.slow
def test_each_mode_learns_and_its_checkpoint_loads(run, settings):
    folder = run(**settings, max_steps=20, learning_rate=5e-3, per_device_train_batch_size=6, logging_steps=5)
    assert history(folder)[-1] < 0.7 * history(folder)[0]
    assert tiny.logits_of(multi_token.load(folder), tiny.row("<image>", images=[tiny.png()])).isfinite().all()
    if "bits" in settings:
        assert main(["export", "--model_lora_path", str(folder), "--output_dir", str(folder / "export")]) == 0
        assert {value.dtype for value in load_file(folder / "export/model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize(("bits", "stored_as"), [(4, torch.uint8), (8, torch.int8), (16, torch.bfloat16)])
def test_bits_is_the_precision_of_the_frozen_layers(run, monkeypatch, bits, stored_as):
    seen, real = set(), MultimodalTrainer.compute_loss

    def observed(trainer, model, *args, **options):
        seen.update(value.dtype for name, value in model.named_parameters() if name.endswith("base_layer.weight"))
        return real(trainer, model, *args, **options)

    monkeypatch.setattr(MultimodalTrainer, "compute_loss", observed)
    run(bits=bits, max_steps=1)
    assert seen == {stored_as}


@pytest.mark.slow
def test_by_default_only_a_new_projector_gets_more_steps_than_a_small_dataset_makes(run, trained):
    def steps(name, **settings):
        folder = run(name, max_steps=None, pretrain_projectors=True, **settings)
        return json.loads((folder / "trainer_state.json").read_text())["global_step"]

    assert steps("default") == 200
    assert steps("asked", num_train_epochs=1) == 3
    assert steps("continued", model_lora_path=str(trained), modalities=[]) == 9


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.slow
def test_evaluating_a_quantised_model_does_not_change_what_it_learns(run, recipe, tmp_path, monkeypatch, bits):
    def repacks(layer, *_):
        """Only some CPUs can do so, and a layer that has been repacked passes no gradient."""
        assert not layer.support_avx512bf16_for_cpu

    def on_such_a_cpu(layer, *args, real=bitsandbytes.nn.Linear4bit.__init__, **options):
        real(layer, *args, **options)
        layer.support_avx512bf16_for_cpu = True
        layer.register_forward_pre_hook(repacks)

    monkeypatch.setattr(bitsandbytes.nn.Linear4bit, "__init__", on_such_a_cpu)
    base = tiny.make_lm(tmp_path / "base", hidden_size=128, intermediate_size=128)
    settings = {**SGD, "model_name_or_path": base, "bits": bits, "max_steps": 3, "save_steps": 1}
    evaluated = run("evaluated", **settings, eval_dataset_path=recipe["dataset_path"])
    torch.testing.assert_close(weights(evaluated), weights(run("plain", **settings)))


@pytest.mark.parametrize(
    "settings", [{"lora_dropout": 0.2}, {"pretrain_projectors": True}, {"lora_enable": False}, {"streaming": True}]
)
@pytest.mark.slow
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(run, tmp_path, settings):
    settings = {**settings, "max_steps": 8, "save_steps": 1, "save_total_limit": 8}
    straight = run("straight", **settings)
    for stop in (2, 3, 4, 8):  # An epoch is three steps.
        save = shutil.copytree(straight / f"checkpoint-{stop}", tmp_path / f"from {stop}" / f"checkpoint-{stop}")
        multi_token.load(save)
        resumed = run(f"from {stop}", **settings, overwrite_output_dir=stop == 4)
        assert not (resumed / "checkpoint-1").exists()
        torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)
        states = [torch.load(folder / "checkpoint-8/optimizer.pt")["state"] for folder in (resumed, straight)]
        torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.slow
def test_a_finished_model_is_kept_and_changed_settings_do_not_resume(run, recipe, data, tmp_path):
    folder = run()
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(MultiTokenError, match="already holds a finished model.*--overwrite_output_dir"):
        run()
    with pytest.raises(MultiTokenError, match="no such file"):
        run(overwrite_output_dir=True, dataset_path="missing.jsonl")
    multi_token.load(folder)
    run(overwrite_output_dir=True, max_steps=2)
    assert ([path.name for path in folder.glob("checkpoint-*")], (folder / "notes.txt").read_text()) == (
        ["checkpoint-2"],
        "mine",
    )
    (folder / "multi_token.json").unlink()
    with pytest.raises(MultiTokenError, match="`max_steps` was 2 and is now 4.*--overwrite_output_dir"):
        run()
    changed = shutil.copytree(data, tmp_path / "changed")
    (changed / "red.png").write_bytes(tiny.png("pink"))
    with pytest.raises(MultiTokenError, match="`rows` has changed"):
        run(max_steps=2, dataset_path=str(changed / "train.jsonl"))
    (tmp_path / "project").mkdir()
    (tmp_path / "project/README.md").write_text("mine")
    with pytest.raises(MultiTokenError, match="README.md, which would be replaced"):
        run("project")


@pytest.mark.parametrize("fault", ["full disk", "not finite"])
@pytest.mark.slow
def test_a_fault_stops_the_run_with_the_last_checkpoint_whole(run, tmp_path, monkeypatch, fault):
    def faulty(real, failing):
        return lambda *args, **options: (failing if (tmp_path / "out/checkpoint-2").exists() else real)(
            *args, **options
        )

    if fault == "full disk":
        monkeypatch.setattr(
            torch, "save", faulty(torch.save, lambda value, _, real=torch.save: real(value, "/dev/full"))
        )
    else:
        monkeypatch.setattr(
            torch.nn.functional,
            "cross_entropy",
            faulty(torch.nn.functional.cross_entropy, lambda logits, *_, **__: logits.sum() * math.nan),
        )
    with pytest.raises(MultiTokenError, match="disk has room" if fault == "full disk" else "not finite.*checkpoint-2"):
        run(save_steps=1, save_total_limit=1)
    assert [name for name in os.listdir(tmp_path / "out") if not name.startswith(".unfinished")] == ["checkpoint-2"]
    monkeypatch.undo()
    steps = count_steps(monkeypatch)
    torch.testing.assert_close(weights(run(save_steps=1)), weights(run("unbroken")), atol=0, rtol=0)
    assert steps == [2, 3, 0, 1, 2, 3]


def test_a_second_run_cannot_write_to_a_folder_that_is_in_use(run, tmp_path, monkeypatch):
    real, refusals = MultimodalTrainer.compute_loss, []

    def with_a_rival(trainer, *args, **options):
        monkeypatch.undo()
        with pytest.raises(MultiTokenError, match="Another run is writing") as refusal:
            run()
        refusals.append(refusal)
        return real(trainer, *args, **options)

    monkeypatch.setattr(MultimodalTrainer, "compute_loss", with_a_rival)
    multi_token.load(run())
    assert len(refusals) == 1


def test_a_shard_that_was_not_gathered_is_not_saved(run, monkeypatch, tmp_path):
    real = write.write_checkpoint

    def with_empty_adapter(*args, weights, **options):
        real(
            *args,
            weights={key: torch.zeros(0) if "lora" in key else value for key, value in weights.items()},
            **options,
        )

    monkeypatch.setattr("multi_token.training.trainer.write_checkpoint", with_empty_adapter)
    with pytest.raises(MultiTokenError, match="lora_A.* is empty"):
        run()
    assert not list((tmp_path / "out").rglob("multi_token.json"))


@pytest.mark.slow
def test_evaluation_plot_card_and_tensorboard(run, recipe):
    settings = {
        "eval_dataset_path": recipe["dataset_path"],
        "save_steps": 2,
        "load_best_model_at_end": True,
        "logging_steps": 1,
    }
    folder = run(**settings, report_to="tensorboard", per_device_eval_batch_size=4, learning_rate=1e-2)
    first, last = history(folder, "eval_loss")
    assert last < first
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert all(word in (folder / "README.md").read_text() for word in ("<speech>", "eval_loss", "loss.png"))
    assert list(folder.rglob("events.out.tfevents*"))


def test_distillation_is_the_kl_from_the_frozen_lm_reading_the_transcript(run, trained, lm, data, tmp_path):
    spoken = tiny.row("What is this? <speech>", "red low", speech_audios=[str(data / "low.wav")])
    settings = {"objective": "distill", "model_lora_path": str(trained), "max_steps": 1, "logging_steps": 1}
    with pytest.raises(MultiTokenError, match="line 1.*transcripts"):
        run(**settings, dataset_path=tiny.write_jsonl(tmp_path / "rows.jsonl", [spoken]))
    folder = run(
        **settings, dataset_path=tiny.write_jsonl(tmp_path / "rows.jsonl", [{**spoken, "transcripts": ["low"]}])
    )
    student, teacher = multi_token.load(trained), tiny.build(lm(), {"builder": "vector", "size": 1})
    count = sum(label != -100 for label in tiny.prompt_of(student, spoken).labels)
    heard, read = (
        (tiny.logits_of(model, row)[-count - 2 : -2] / 2).log_softmax(-1)
        for model, row in ((student, spoken), (teacher, tiny.row("What is this? low", "red low")))
    )
    assert history(folder)[0] == pytest.approx(
        float(functional.kl_div(heard, read, reduction="batchmean", log_target=True)), abs=1e-3
    )


def test_datasets_are_mixed_by_weight(run, recipe, tmp_path, monkeypatch):
    seen, real = [], MultimodalTrainer.make_batch
    monkeypatch.setattr(MultimodalTrainer, "make_batch", lambda self, batch: seen.extend(batch) or real(self, batch))
    extra = tiny.write_jsonl(tmp_path / "extra.jsonl", [tiny.row("extra", "x")])
    run(dataset_path=[recipe["dataset_path"], extra], dataset_weights=[0.5, 3], max_steps=-1, num_train_epochs=1)
    assert (len(seen), sum("extra" in tiny.make_tokenizer().decode(example.prompt.ids) for example in seen)) == (6, 3)


def test_long_rows_are_grouped_by_length():
    lengths = [(index * 37) % 103 for index in range(103)]
    order = [
        sample.place for sample in EpochSampler([103], [1], seed=0, epoch=lambda: 0, group_size=4, lengths=lengths)
    ]
    assert sorted(order) == list(range(103))
    batches = [[lengths[index] for index in order[start : start + 4]] for start in range(0, 100, 4)]
    assert max(max(batch) - min(batch) for batch in batches) <= 6


@pytest.mark.slow
def test_each_item_is_encoded_once_across_epochs_and_runs(run, senses, tmp_path, monkeypatch):
    encoded, real = [], Picture.encode
    monkeypatch.setattr(Picture, "encode", lambda self, items: encoded.extend(items) or real(self, items))
    settings = {"feature_cache_dir": str(tmp_path / "cache"), "max_steps": 6}
    run("first", **settings)
    run("second", **settings, modalities=[senses[0], {**senses[1], "projector_width": 8}])
    assert len(encoded) == 2
    for file in (tmp_path / "cache").rglob("*.features"):
        file.write_bytes(file.read_bytes()[:-4])
    run("damaged", **settings)
    assert len(encoded) == 4
    run("other layer", **settings, modalities=[senses[0], {**senses[1], "layer": -2}])
    assert len(encoded) == 6


def test_the_feature_cache_is_bounded_and_drops_older_runs_first(tmp_path):
    def fill(cache, name):
        for index in range(40):
            cache.put(f"{name}{index}", torch.full((250,), float(index)), None)
        assert sum(file.stat().st_size for file in tmp_path.rglob("*.features")) <= 20_000

    fill(FeatureCache(tmp_path, 20_000), "old")
    for file in tmp_path.rglob("*.features"):
        os.utime(file, (0, 0))
    fill(cache := FeatureCache(tmp_path, 20_000), "new")
    assert cache.get("old0") is None
    assert [cache.get(f"new{index}")[0][0] for index in range(15)] == list(range(15))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset_weights": [1, 2]}, "one number for each of the 1 datasets"),
        ({"push_to_hub": True}, "Run `multi-token upload`"),
        ({"streaming": True, "validation_fraction": 0.1}, "No rows can be cut from a stream"),
        ({"streaming": True, "max_steps": None}, "--streaming needs --max_steps"),
        ({"streaming": True, "dataloader_num_workers": 1}, "each worker would repeat the rows"),
        ({"validation_group": "a", "eval_dataset_path": "b"}, "cuts the validation rows itself"),
        ({"lr_scheduler_type": "wavy"}, "wavy"),
        ({"fp16": True, "use_cpu": True}, "--fp16 needs an NVIDIA GPU"),
        ({"fsdp": True}, "--fsdp needs several processes"),
        ({"bits": 4, "lora_enable": False}, "need the base model frozen"),
        ({"model_cls": "Other"}, "--model_cls Other is unknown"),
        ({"encoding": "klingon"}, "the name of a text encoding"),
        ({"objective": "align", "streaming": True}, "does not go with --streaming"),
        ({"objective": "align", "lora_enable": False}, "leaves the language model as it is"),
        ({"objective": "distill", "lora_enable": False}, "needs the base model frozen"),
        ({"objective": "dpo", "augment": True}, "Remove --augment"),
        ({"objective": "grpo", "reward_funcs": "cer", "reward_weights": [1, 2]}, "a number for each of the 1 rewards"),
        ({"modalities": []}, "Give --encoder_name_or_path"),
        ({"modalities": [{"size": 2}]}, "each modality needs a builder"),
        ({"modalities": [{"builder": "vector", "factor": 2}]}, "factor applies only to"),
        ({"modalities": [{"builder": "vector", "layer": -2}]}, "The vector modality has no encoder"),
        ({"modalities": [{"builder": "signal", "layer": -2}]}, "has an encoder of its own"),
        ({"modalities": ["vector"], "max_tiles": 4}, "Remove --max_tiles"),
        ({"model_name_or_path": None}, "Give --model_name_or_path"),
        ({"model_lora_path": "a", "pretrained_projectors_path": "b"}, "not both"),
        ({"chat_template": "missing.jinja"}, "neither a Jinja template nor a file"),
        ({"chat_template": "{{ 'always the same' }}"}, "drops the assistant's text"),
        ({"enable_thinking": True}, "has no such switch"),
        ({"encoder_name_or_path": "a,b,c"}, "MODALITY=ENCODER"),
        ({"plugin": "missing.py"}, "The plugin missing.py cannot be imported"),
        ({"resume_from_checkpoint": "."}, "is not a mid-run checkpoint"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_flags_that_cannot_work_are_refused_and_nothing_is_written(run, tmp_path, flags, message):
    with pytest.raises(MultiTokenError, match=message):
        run(**flags)
    assert not (tmp_path / "out").exists()


def test_a_stream_skips_the_bad_rows_that_it_may_and_stops_at_one_more(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("multi_token.training.data.SAMPLE_ROWS", 4)
    rows = [tiny.row("<vector>", "red", vectors=[[0, 1]])] * 4 + [tiny.row("<vector>", "red", vectors=[[0]])] * 2
    flags = {
        "modalities": ["vector"],
        "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        "streaming": True,
    }
    assert (run(**flags, max_bad_rows=2) / "multi_token.json").exists()
    assert "Skipping bad row 2 of" in caplog.text
    with pytest.raises(MultiTokenError, match="2 of . rows were bad, which is past --max_bad_rows.*line [56]"):
        run("strict", **flags, max_bad_rows=1)
