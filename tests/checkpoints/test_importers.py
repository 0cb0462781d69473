"""The original's checkpoints, and transformers' own vision models."""

import json
import shutil

import pytest
import tiny
import torch
import transformers as tf
from families import CROPPED, SMOLVLM, VISION
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file
from serving_tools import data_uri, post, running
from tiny import train

import multi_token
from multi_token.cli.main import main
from multi_token.errors import MultiTokenError
from multi_token.inputs import collation
from multi_token.modalities.original import middle_run

ENCODERS = {"vision": "clip", "audio_whisper": "whisper", "audio_clap": "clap", "video": "xclip", "document": "gte"}


def reference_cases(shared):
    """For each checkpoint, its loading options and its cases."""
    legacy, grouped = shared / "legacy", {}
    for case in json.loads((legacy / "cases.json").read_text())["cases"]:
        encoder = next(folder for start, folder in ENCODERS.items() if case["builder"].startswith(start))
        grouped.setdefault((str(legacy / case["checkpoint"]), str(legacy / "encoders" / encoder)), []).append(case)
    return grouped.items()


def later_base(shared, folder, files):
    shutil.copytree(shared / "legacy/base", folder, copy_function=shutil.copyfile)
    later = json.loads((shared / "legacy/cases.json").read_text())["later_tokenizer"]
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **later}))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    (folder / "tokenizer.json").write_text(json.dumps({**tokenizer, "normalizer": None, "pre_tokenizer": metaspace}))
    for name in {"tokenizer.json", "tokenizer.model"} - set(files):
        (folder / name).unlink()
    return folder


@pytest.mark.parametrize("later_files", [None, ["tokenizer.json", "tokenizer.model"], ["tokenizer.model"]])
@pytest.mark.slow
def test_all_reference_cases_match(shared, tmp_path, monkeypatch, later_files):
    base = later_base(shared, tmp_path / "base", later_files) if later_files else shared / "legacy/base"
    monkeypatch.chdir(shared / "legacy")
    matched = 0
    for (checkpoint, encoder), cases in reference_cases(shared):
        model = multi_token.load(checkpoint, model_name_or_path=base, encoder_name_or_path=encoder)
        for case in cases:
            prompt, filler = tiny.prompt_of(model, case["request"]), model.processor.prompt_builder.filler_id
            assert [{"start": span["start"], "length": span["length"]} for span in prompt.spans] == case[
                "placeholder_runs"
            ], case["id"]
            assert prompt.ids == [filler if token < 0 else token for token in case["input_ids"]], case["id"]
            assert prompt.labels[1:] == case["labels"][1:], case["id"]
            logits = tiny.logits_of(model, case["request"])[-1, case["top20_ids"]]
            assert logits.tolist() == pytest.approx(case["top20_logits"], abs=1e-4), case["id"]
            matched += 1
    assert matched == 43


@pytest.mark.slow
def test_reference_cases_give_the_same_text_through_the_server(shared):
    matched = 0
    for (checkpoint, encoder), cases in reference_cases(shared):
        loading = {"model_name_or_path": str(shared / "legacy/base"), "encoder_name_or_path": encoder, "load_bits": 32}
        with running(checkpoint, loading, media_root=shared / "legacy") as server:
            for case in (case for case in cases if case["request"]["messages"][-1]["role"] == "user"):
                _, answer = post(server, "/generate", {**case["request"], "max_new_tokens": 12})
                assert answer["output"] == case["greedy_text"], case["id"]
                matched += 1
    assert matched == 36


@pytest.fixture
def original(lm, tmp_path):
    """An audio_whisper checkpoint in the original's layout, eleven tokens wide."""
    torch.manual_seed(0)
    folder, base = tmp_path / "original", tf.AutoModelForCausalLM.from_pretrained(lm("mistral"))
    config = {
        **base.config.to_dict(),
        "model_type": "mistral-lmm",
        "modality_builder": "audio_whisper",
        "_name_or_path": lm("mistral"),
    }
    get_peft_model(base, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"0.weight": (32, 16), "0.bias": (32,), "2.weight": (32, 32), "2.bias": (32,)}
    prefix = "base_model.model.model.audio_whisper_lmm_projector.mlps"
    weights = {
        f"{prefix}.{n}.{key}": torch.randn(shape).bfloat16() / 4 for n in range(11) for key, shape in shapes.items()
    }
    torch.save(weights, folder / "non_lora_trainables.bin")
    return folder


SPOKEN = tiny.row("<speech> What?", speech_audios=[tiny.wav()])


def test_both_adapter_formats_load_and_the_width_comes_from_the_weights(original, encoder, caplog):
    model = multi_token.load(original, encoder_name_or_path=encoder("whisper"))
    assert tiny.prompt_of(model, SPOKEN).spans[0]["length"] == 11
    torch.save(load_file(original / "adapter_model.safetensors"), original / "adapter_model.bin")
    (original / "adapter_model.safetensors").unlink()
    again = multi_token.load(original, encoder_name_or_path=encoder("whisper"))
    assert torch.equal(tiny.logits_of(again, SPOKEN), tiny.logits_of(model, SPOKEN))
    model.chat("<speech>", speech_audios=[tiny.wav(seconds=31)], max_new_tokens=1)
    assert "only the first 30 s" in caplog.text


def test_a_lost_adapter_is_named_before_the_base_is_touched_and_training_goes_on(original, encoder, data, tmp_path):
    (original / "adapter_model.safetensors").unlink()
    with pytest.raises(MultiTokenError, match="adapter_model.safetensors.*--pretrained_projectors_path"):
        multi_token.load(original, model_name_or_path="/no/such/base")
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [tiny.row("<speech>", "low", speech_audios=[str(data / "low.wav")])]
    )
    run = {
        "dataset_path": rows,
        "encoder_name_or_path": encoder("whisper"),
        "max_steps": 1,
        "output_dir": str(tmp_path / "out"),
    }
    model = multi_token.load(train({**run, "pretrained_projectors_path": str(original)}))
    assert tiny.prompt_of(model, SPOKEN).spans[0]["length"] == 11


@pytest.mark.slow
def test_the_originals_checkpoint_trains_on_and_is_saved_in_our_format(original, encoder, data, tmp_path):
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [tiny.row("<speech>", "low", speech_audios=[{"path": str(data / "low.wav")}])]
    )
    run = {
        "dataset_path": rows,
        "encoder_name_or_path": encoder("whisper"),
        "model_lora_path": str(original),
        "max_steps": 2,
    }
    before = tiny.logits_of(multi_token.load(original, encoder_name_or_path=encoder("whisper")), SPOKEN)
    unmoved = train({**run, "learning_rate": 1e-12, "output_dir": str(tmp_path / "unmoved")})
    moved = train({**run, "learning_rate": 1e-2, "output_dir": str(tmp_path / "moved")})
    torch.testing.assert_close(tiny.logits_of(multi_token.load(unmoved), SPOKEN), before)
    assert not torch.allclose(tiny.logits_of(multi_token.load(moved), SPOKEN), before, atol=1e-2)


def test_a_pickle_that_would_run_code_is_refused(original, encoder):
    torch.save({"x": shutil.rmtree}, original / "non_lora_trainables.bin")
    with pytest.raises(MultiTokenError, match="not a plain file of tensors"):
        multi_token.load(original, encoder_name_or_path=encoder("whisper"))


@pytest.mark.slow
def test_the_originals_commands_and_arrow_datasets_work(lm, encoder, tmp_path, caplog, capsys):
    import datasets

    (tmp_path / "clips").mkdir()
    clips = datasets.Dataset.from_dict({"audio": [{"bytes": tiny.wav(), "path": None}]})
    clips.cast_column("audio", datasets.Audio()).to_parquet(tmp_path / "clips/train.parquet")
    items = [
        {"array": tiny.tone().tolist(), "sampling_rate": 16_000},
        {"dataset_args": {"path": str(tmp_path / "clips"), "split": "train"}, "idx": 0},
    ]
    for index, item in enumerate(items):
        datasets.Dataset.from_list([{"id": "a", **tiny.row("<speech>", "low", speech_audios=[item])}]).save_to_disk(
            tmp_path / f"arrow{index}"
        )
    common = f"""train --model_name_or_path {lm("mistral")} --model_cls MistralLMMForCausalLM
        --modality_builder audio_whisper --encoder_name_or_path {encoder("whisper")} --lora_enable True --bf16 True
        --num_train_epochs 2 --gradient_checkpointing True --per_device_train_batch_size 1
        --per_device_eval_batch_size 1 --gradient_accumulation_steps 32 --model_max_length 2048
        --evaluation_strategy no --save_strategy steps --save_steps 2048 --save_total_limit 1 --learning_rate 1e-5
        --weight_decay 0. --warmup_ratio 0.03 --lr_scheduler_type cosine --dataloader_num_workers 2 --logging_steps 1"""
    first = f"{common} --dataset_path {tmp_path}/arrow0 --output_dir {tmp_path}/one --pretrain_projectors"
    assert main(f"{first} --tf32 True".split()) == 1
    assert "--tf32 needs an NVIDIA GPU" in capsys.readouterr().err
    assert main(first.split()) == 0
    assert "leaves LoRA untrained" in caplog.text
    second = f"{common} --dataset_path {tmp_path}/arrow1 --output_dir {tmp_path}/two"
    assert main(f"{second} --pretrained_projectors_path {tmp_path}/one/non_lora_trainables.bin".split()) == 0
    assert (
        json.loads((tmp_path / "two/trainer_state.json").read_text())["log_history"][0]["learning_rate"] == 0
    )  # Warm-up.
    assert (tmp_path / "two/adapter_model.safetensors").is_file()


def test_the_middle_run_of_frames_is_taken():
    assert [middle_run(total, 8)[0] for total in (9, 10, 11, 109)] == [0, 0, 1, 50]


def stock_inputs(processor, photo):
    parts = [{"type": "image", "image": Image.open(photo)}, {"type": "text", "text": "What is this?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": parts}], **options)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.slow
def test_a_llava_matches_transformers_and_can_be_tuned(encoder, data, tmp_path, family):
    template = (
        "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}"
        "{{ '<image>\n' if part.type == 'image' else part.text + ' ' }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    tokenizer, folder = tiny.make_tokenizer(None, added=["<image>"]), tmp_path / "llava"
    vision = tf.CLIPVisionConfig(**tiny.LAYERS, image_size=32, patch_size=8)
    config = tf.LlavaConfig(
        vision_config=vision,
        text_config=tiny.lm_config(family, tokenizer),
        image_token_index=len(tokenizer) - 1,
        image_seq_length=16,
    )
    stock = tf.LlavaForConditionalGeneration(config).eval()
    pictures = tf.AutoImageProcessor.from_pretrained(encoder("clip"))
    processor = tf.LlavaProcessor(pictures, tokenizer, 8, "default", template, num_additional_image_tokens=1)
    stock.save_pretrained(folder)
    processor.save_pretrained(folder)
    inputs = stock_inputs(processor, data / "red.png")
    request = tiny.row("<image>What is this?", images=[str(data / "red.png")])
    torch.testing.assert_close(
        tiny.logits_of(multi_token.load(folder), request), stock(**inputs).logits[0], atol=1e-4, rtol=1e-4
    )
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [tiny.row("<image>What is this?", "red", images=request["images"])]
    )
    run = {"model_lora_path": str(folder), "dataset_path": rows, "max_steps": 30, "learning_rate": 1e-2}
    for name, settings in (("lora", {}), ("full", {"lora_enable": False})):
        with running(train({**run, **settings, "output_dir": str(tmp_path / name)})) as server:
            assert post(server, "/generate", {**request, "images": [data_uri(tiny.png())]})[1]["output"] == "red"
        multi_token.export(tmp_path / name, tmp_path / name / "stock", format="transformers")
        exported = tf.LlavaForConditionalGeneration.from_pretrained(tmp_path / name / "stock")(**inputs).logits[0]
        torch.testing.assert_close(
            exported, tiny.logits_of(multi_token.load(tmp_path / name), request), atol=1e-3, rtol=0
        )


@pytest.mark.slow
@torch.no_grad()
def test_smolvlm_matches_transformers():
    photo = tiny.ROOT.parent / "shared/data/receipts/images/082.jpg"
    photo = photo if photo.exists() else tiny.ROOT / "docs/web-page.png"
    model = multi_token.load(SMOLVLM, max_tiles=4)
    stock = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    for max_tiles, splitting in ((4, {"size": {"longest_edge": 1024}}), (1, {"do_image_splitting": False})):
        inputs = stock_inputs(tf.AutoProcessor.from_pretrained(SMOLVLM, **splitting), photo)
        assert (inputs["pixel_values"].shape[1] > 1) == (max_tiles > 1)
        prompt = tiny.prompt_of(model, tiny.row("<image>What is this?", images=[photo]))
        logits = model(**collation.pad_left([prompt])).logits
        torch.testing.assert_close(logits, stock(**inputs).logits, atol=1e-3, rtol=0)
        model.processor = model.processor.with_settings("image", {"max_tiles": 1})


def template_with(token):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ part.text if part.type == 'text' else '{token}' }}}}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def finished_model(family):
    """A stock model and its processor."""
    token = "<|AUDIO|>" if family == "qwen2_audio" else "<image>"
    marks = ["<|audio_bos|>", "<|audio_eos|>"]
    tokenizer, template = tiny.make_tokenizer(None, added=[*marks, token]), template_with(token)
    text, index = tiny.lm_config("llama", tokenizer), len(tokenizer) - 1
    clip = {"vision_config": tf.CLIPVisionConfig(**VISION), "text_config": text, "image_token_index": index}
    counting = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    if family == "llava_next":
        grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
        pictures = tf.LlavaNextImageProcessorPil(**CROPPED, **grids)
        processor = tf.LlavaNextProcessor(pictures, tokenizer, chat_template=template, **counting)
        return tf.LlavaNextForConditionalGeneration(tf.LlavaNextConfig(**clip, **grids)), processor
    if family == "vipllava":
        processor = tf.LlavaProcessor(
            tf.CLIPImageProcessorPil(**CROPPED), tokenizer, chat_template=template, **counting
        )
        return tf.VipLlavaForConditionalGeneration(tf.VipLlavaConfig(**clip, vision_feature_layers=[-2, 0])), processor
    audio = {
        "d_model": 16,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 16,
        "num_mel_bins": 80,
    }
    config = tf.Qwen2AudioConfig(audio_config=audio, text_config=text, audio_token_index=index)
    processor = tf.Qwen2AudioProcessor(
        tf.WhisperFeatureExtractor(), tokenizer, template_with(f"{marks[0]}{token}{marks[1]}")
    )
    return tf.Qwen2AudioForConditionalGeneration(config), processor


def save_finished_model(family, folder):
    torch.manual_seed(0)
    stock, processor = finished_model(family)
    stock.save_pretrained(folder)
    processor.save_pretrained(folder)
    return stock.eval(), tf.AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("family", ["llava_next", "vipllava", "qwen2_audio"])
@pytest.mark.slow
def test_a_model_that_only_splices_is_imported_with_its_logits_and_can_be_tuned(tmp_path, family):
    stock, processor = save_finished_model(family, tmp_path / "stock")
    if family == "qwen2_audio":
        part, item = {"type": "audio", "audio": tiny.tone()}, (tiny.tone(), 16_000)
    else:
        item = Image.radial_gradient("L").convert("RGB").crop((0, 0, 40, 90))
        part = {"type": "image", "image": item}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What is "}, part, {"type": "text", "text": "?"}]}
    ]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = multi_token.load(tmp_path / "stock")
    (own,) = (modality.settings for modality in model.modalities.values())
    question = tiny.row(f"What is {own.placeholder}?", **{own.data_key: [item]})
    torch.testing.assert_close(tiny.logits_of(model, question), stock(**inputs).logits[0], atol=1e-4, rtol=1e-4)
    rows = [tiny.row(f"What is {own.placeholder}?", "red", **{own.data_key: [item]})]
    multi_token.train(tmp_path / "stock", rows, max_steps=20, learning_rate=1e-2, output_dir=tmp_path / "tuned")
    assert multi_token.load(tmp_path / "tuned").predict([question])[0].text == "red"
