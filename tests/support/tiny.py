"""Tiny random models of the real classes, and media and rows made up for them."""

import io
import json
import shutil
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import multi_token
from multi_token.inputs.messages import parse_conversation
from multi_token.media.source import Access
from multi_token.modalities.registry import build_modality
from multi_token.settings.modalities import ModalitySpec

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
    "{% elif m.role == 'system' %}{{ m.content }}\n{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
FAMILIES = {
    "llama": (tf.LlamaConfig, CHATML, {}),
    "mistral": (tf.MistralConfig, MISTRAL, {"sliding_window": 12}),
    "qwen": (tf.Qwen3Config, CHATML, {}),
    "gemma": (
        tf.Gemma3TextConfig,
        GEMMA,
        {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "mixtral": (tf.MixtralConfig, MISTRAL, {"num_local_experts": 2}),
    "gemma2": (tf.Gemma2Config, GEMMA, {}),
}
ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def make_tokenizer(template=CHATML, added=("<sensor>",)):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["user assistant system What is this? red blue high low"] * 3, trainer)
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
    tokenizer.add_tokens(list(added), special_tokens=True)
    return tokenizer


def lm_config(family, tokenizer, **overrides):
    config, _, own = FAMILIES[family]
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return config(**{**LAYERS, **sizes, **ids, "initializer_range": 0.2, **own, **overrides})


def make_lm(folder, family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    tokenizer = make_tokenizer(FAMILIES[family][1])
    tf.AutoModelForCausalLM.from_config(lm_config(family, tokenizer, **overrides)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def forget_end_of_turn(folder):
    """As in a base model, <|im_end|> gets the same output row as tokens that were never trained."""
    weights = load_file(file := Path(folder, "model.safetensors"))
    weights["lm_head.weight" if "lm_head.weight" in weights else "model.embed_tokens.weight"][3:7] = 0.01
    save_file(weights, file, {"format": "pt"})
    return str(folder)


def write_preprocessor(folder, **values):
    Path(folder, "preprocessor_config.json").write_text(json.dumps(values))


def make_encoder(folder, kind):
    torch.manual_seed(0)
    small = {**LAYERS, "hidden_size": 24}
    vision = {**small, "image_size": 32, "patch_size": 8}
    text = {**small, "vocab_size": 310, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    cropped = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    square = {"size": {"height": 32, "width": 32}}
    if kind == "whisper":
        halves = {
            f"{half}_{name}": size
            for half in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
        }
        ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        config = tf.WhisperConfig(d_model=16, vocab_size=301, init_std=0.2, begin_suppress_tokens=None, **halves, **ids)
        model = tf.WhisperForConditionalGeneration(config)
        model.generation_config = tf.GenerationConfig(
            max_length=8, is_multilingual=False, no_timestamps_token_id=290, **ids
        )
        tf.WhisperFeatureExtractor().save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
    elif kind == "wav2vec2":
        convolutions = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        model = tf.Wav2Vec2Model(tf.Wav2Vec2Config(**small, **convolutions))
        tf.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    elif kind == "clap":
        audio = {
            "hidden_size": 32,
            "patch_embeds_hidden_size": 4,
            "depths": [1] * 4,
            "num_attention_heads": [1] * 4,
            "enable_fusion": True,
            "aff_block_r": 1,
        }
        model = tf.ClapModel(tf.ClapConfig(text_config=text, audio_config=audio, projection_dim=20))
        tf.ClapFeatureExtractor().save_pretrained(folder)
    elif kind == "xclip":
        mit = {"mit_hidden_size": 16, "mit_intermediate_size": 16, "mit_num_attention_heads": 2}
        sizes = {"projection_dim": 16, "prompt_num_attention_heads": 2}
        model = tf.XCLIPModel(tf.XCLIPConfig(text_config=text, vision_config={**vision, **mit}, **sizes))
        write_preprocessor(folder, image_processor_type="VideoMAEImageProcessor", **cropped)
    elif kind == "bert":
        model = tf.BertModel(tf.BertConfig(**text, max_position_embeddings=32))
        letters = "abcdefghijklmnopqrstuvwxyz"
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
        tf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    else:
        model, processor, sizes = {
            "clip": lambda: (tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision)), "CLIP", cropped),
            "siglip": lambda: (
                tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=vision)),
                "Siglip",
                square,
            ),
            "dinov2": lambda: (tf.Dinov2Model(tf.Dinov2Config(**vision)), "Bit", cropped),
            "vit": lambda: (tf.ViTForImageClassification(tf.ViTConfig(**vision)), "ViT", square),
        }[kind]()
        write_preprocessor(folder, image_processor_type=f"{processor}ImageProcessor", **sizes)
    model.save_pretrained(folder)
    return str(folder)


def png(colour="red", size=(40, 30), format="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), format)
    return file.getvalue()


def tone(pitch=440, seconds=0.5, rate=16_000):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def wav(pitch=440, seconds=0.5, rate=16_000, format="WAV"):
    soundfile.write(file := io.BytesIO(), tone(pitch, seconds, rate), rate, format=format)
    return file.getvalue()


def video(frames=12, format="mp4", codec="libx264", rotation=0):
    """Frame n is a grey of level 8 n, modulo 256, with a red top left corner."""
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate=25, width=64, height=32, pix_fmt="yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frames):
            pixels = np.full((32, 64, 3), index * 8 % 256, np.uint8)
            pixels[:8, :8] = (255, 0, 0)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def row(question, answer=None, **media):
    answers = [] if answer is None else [{"role": "assistant", "content": answer}]
    return {"messages": [{"role": "user", "content": question}, *answers], **media}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(one) + "\n" for one in rows))
    return str(path)


def build(lm, *specs, template=None, save_to=None):
    """A model with random projectors."""
    torch.manual_seed(0)
    model = multi_token.create(lm, specs, chat_template=template, device="cpu")
    if save_to:
        model.save_pretrained(save_to)
    return model


def modality(**spec):
    return build_modality(ModalitySpec.parse(spec), CPU)


def train(flags):
    return multi_token.train(**flags).output_dir


def prompt_of(model, request):
    return model.processor.prepare(parse_conversation(request, model.processor.modalities), Access())


@torch.no_grad()
def logits_of(model, request):
    prompt = prompt_of(model, request)
    return model(torch.tensor([prompt.ids]), spans=[prompt.spans]).logits[0]


def count_encoded(model):
    """A list that gains a modality's name for every item that is encoded."""
    seen = []
    for name, modality in model.processor.modalities.items():

        def counting(items, name=name, encode=modality.encode):
            seen.extend([name] * len(items))
            return encode(items)

        modality.encode = counting
    return seen


def unfinish(folder, last):
    """Leaves a run's folder as a kill after that step would."""
    for path in [*folder.glob("*.*"), *(path for path in folder.glob("checkpoint-*") if int(path.name[11:]) > last)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
