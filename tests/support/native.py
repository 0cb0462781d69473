"""A tiny random model of the real class, with its real processor, for each native family that the manual lists."""

import base64
import json

import numpy as np
import tiny
import torch
import transformers as tf
from families import CROPPED, SQUARE, VISION
from mistral_common.tokens.tokenizers.base import SpecialTokens
from PIL import Image

RATE = 16_000
NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
WHISPER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "num_mel_bins": 80}
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_TOKENS = {
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}
QWEN_MARKS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
QWEN_SOUND = "<|audio_bos|><|AUDIO|><|audio_eos|>"
GEMMA_TOKENS = {f"{name}_token": f"<{name}_mark>" for name in ("boi", "boa", "eoi", "image", "eoa", "audio")}


def template(**marks):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        f"{{% for part in m.content %}}{{{{ part.text if part.type == 'text' else {marks}[part.type] }}}}{{% endfor %}}"
        "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer_with(added=(), **named):
    tokenizer = tiny.make_tokenizer(None, added=[*added, *named.values()])
    names = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens=named, **names)


def text(tokenizer, **values):
    sizes = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 2048}
    ids = {"bos_token_id": 1, "eos_token_id": 4, "pad_token_id": 0}
    return {**tiny.LAYERS, **sizes, **ids, "initializer_range": 0.2, **values}


def qwen_ids(tokenizer):
    names = ("vision_start", "vision_end", "image", "video")
    ids = tokenizer.convert_tokens_to_ids(list(QWEN_TOKENS.values())[:4])
    return {f"{name}_token_id": index for name, index in zip(names, ids, strict=True)}


def three_axes(sections=(2, 1, 1), **values):
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **values}


QWEN_SIZES = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
}
QWEN_2_TOWER = {**QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]}


def qwen2_5_vl():
    tokenizer = tokenizer_with(**QWEN_TOKENS)
    words = text(tokenizer, rope_parameters=three_axes())
    config = tf.Qwen2_5_VLConfig(text_config=words, vision_config=QWEN_2_TOWER, **qwen_ids(tokenizer))
    parts = tf.Qwen2VLImageProcessor(**QWEN_SIZES), tokenizer, tf.Qwen2VLVideoProcessor(**QWEN_SIZES)
    return config, tf.Qwen2_5_VLProcessor(*parts, chat_template=template(**QWEN_MARKS))


def qwen3(kind, tower=None, **values):
    tokenizer = tokenizer_with(**QWEN_TOKENS)
    words = text(tokenizer, **{"rope_parameters": three_axes(mrope_interleaved=True), **values})
    vision = {**QWEN_TOWER, "num_position_embeddings": 16, **(tower or {})}
    videos = tf.Qwen3VLVideoProcessor(patch_size=4, size={"shortest_edge": 16 * 16, "longest_edge": 4 * 24 * 24})
    processor = tf.Qwen3VLProcessor(tf.Qwen2VLImageProcessor(**QWEN_SIZES), tokenizer, videos, template(**QWEN_MARKS))
    return kind(text_config=words, vision_config=vision, **qwen_ids(tokenizer)), processor


HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": three_axes(mrope_interleaved=True, partial_rotary_factor=1.0),
    **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}


def omni():
    tokenizer = tokenizer_with(**QWEN_TOKENS, audio_token="<|AUDIO|>")
    ids = {f"{kind}_token_index": getattr(tokenizer, f"{kind}_token_id") for kind in ("image", "video", "audio")}
    thinker = {
        "text_config": text(tokenizer, rope_parameters=three_axes()),
        "vision_config": {**QWEN_2_TOWER, "patch_size": 14, "window_size": 56},  # Its processor enlarges frames.
        "audio_config": {**WHISPER, "output_dim": 32},
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "audio_start_token_id": tokenizer.audio_bos_token_id,
        "audio_end_token_id": tokenizer.audio_eos_token_id,
        **ids,
    }
    parts = tf.Qwen2VLImageProcessor(), tf.Qwen2VLVideoProcessor(), tf.WhisperFeatureExtractor()
    processor = tf.Qwen2_5OmniProcessor(*parts, tokenizer, template(**QWEN_MARKS, audio=QWEN_SOUND))
    return tf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False), processor


def qwen2_audio():
    tokenizer = tokenizer_with(["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"])
    words = text(tokenizer, model_type="qwen2")
    config = tf.Qwen2AudioConfig(audio_config=WHISPER, text_config=words, audio_token_index=len(tokenizer) - 1)
    return config, tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(), tokenizer, template(audio=QWEN_SOUND))


def gemma_ids(tokenizer, names):
    return {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names.split()}


def gemma3():
    tokenizer = tokenizer_with(**GEMMA_TOKENS)
    ids = {name.replace("_id", "_index"): index for name, index in gemma_ids(tokenizer, "boi eoi image").items()}
    words = text(tokenizer, **WINDOWED, query_pre_attn_scalar=8)
    config = tf.Gemma3Config(text_config=words, vision_config=VISION, mm_tokens_per_image=16, **ids)
    return config, tf.Gemma3Processor(tf.Gemma3ImageProcessor(**SQUARE), tokenizer, template(image="<boi_mark>"), 16)


PER_LAYER = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 8,
}
GEMMA_3N = {**PER_LAYER, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4}


def gemma3n():
    tokenizer = tokenizer_with(**GEMMA_TOKENS)
    first, second = tokenizer.eoi_token_id, tokenizer.eoa_token_id  # From these on, tokens have tables of their own.
    vision = {"architecture": "test_resnet", "hidden_size": 96, "vocab_offset": first, "vocab_size": 2}
    audio = {"hidden_size": 16, "conf_num_attention_heads": 2, "conf_num_hidden_layers": 1, "vocab_size": 2}
    config = tf.Gemma3nConfig(
        text_config=text(tokenizer, **GEMMA_3N, vocab_size_per_layer_input=first),
        vision_config=vision,
        audio_config={**audio, "sscp_conv_channel_size": [4, 4], "vocab_offset": second},
        vision_soft_tokens_per_image=4,
        audio_soft_tokens_per_image=8,
        **gemma_ids(tokenizer, "boi eoi image boa eoa audio"),
    )
    parts = tf.Gemma3nAudioFeatureExtractor(), tf.SiglipImageProcessor(size={"height": 64, "width": 64}), tokenizer
    return config, tf.Gemma3nProcessor(*parts, template(image="<image_mark>", audio="<audio_mark>"), 8, 4)


def gemma4(**values):
    tokenizer = tokenizer_with(["<|video|>"], **GEMMA_TOKENS)
    vision = {**tiny.LAYERS, "num_key_value_heads": 4, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    config = tf.Gemma4Config(
        text_config=text(tokenizer, **values, global_head_dim=16, vocab_size_per_layer_input=len(tokenizer)),
        vision_config={**vision, "position_embedding_size": 64},
        audio_config=audio,
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        **gemma_ids(tokenizer, "boi eoi image boa audio"),
    )
    sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    parts = (
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(**sizes),
        tokenizer,
        tf.Gemma4VideoProcessor(**sizes),
    )
    return config, tf.Gemma4Processor(*parts, template(image="<image_mark>", audio="<audio_mark>", video="<|video|>"))


def internvl():
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    tokenizer = tokenizer_with(**names, context_image_token="<IMG_CONTEXT>")
    words, index = text(tokenizer, model_type="qwen2"), tokenizer.context_image_token_id
    config = tf.InternVLConfig(vision_config=VISION, text_config=words, image_token_id=index, image_seq_length=4)
    parts = tf.GotOcr2ImageProcessor(**SQUARE, max_patches=4), tokenizer, tf.InternVLVideoProcessor(**SQUARE)
    return config, tf.InternVLProcessor(*parts, 4, template(image="<IMG_CONTEXT>\n", video="<video>\n"))


def mistral3():
    tokenizer = tokenizer_with(["[IMG_BREAK]", "[IMG_END]", "[IMG]"])
    words, vision = text(tokenizer, model_type="mistral"), {**VISION, "hidden_size": 32, "patch_size": 4}
    config = tf.Mistral3Config(vision_config=vision, text_config=words, image_token_index=len(tokenizer) - 1)
    pictures = tf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size={"height": 4, "width": 4})
    return config, tf.PixtralProcessor(pictures, tokenizer, 4, 2, template(image="[IMG]"))


def onevision():
    tokenizer, grids = tokenizer_with(["<video>", "<image>"]), {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    ids = {"image_token_index": len(tokenizer) - 1, "video_token_index": len(tokenizer) - 2}
    config = tf.LlavaOnevisionConfig(
        vision_config=VISION, text_config=text(tokenizer, model_type="qwen2"), **grids, **ids
    )
    parts = tf.LlavaOnevisionImageProcessor(**SQUARE, **grids), tokenizer, tf.LlavaOnevisionVideoProcessor(**SQUARE)
    return config, tf.LlavaOnevisionProcessor(*parts, 16, "full", template(image="<image>", video="<video>"))


def llava(kind=tf.LlavaConfig, **values):
    tokenizer = tokenizer_with(["<image>"])
    config = kind(vision_config=VISION, text_config=text(tokenizer), image_token_index=len(tokenizer) - 1, **values)
    counting = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    pictures = tf.CLIPImageProcessor(**CROPPED)
    return config, tf.LlavaProcessor(pictures, tokenizer, chat_template=template(image="<image>"), **counting)


def voxtral(folder):
    """Its tokenizer is a file of Mistral's own, from which the chat template is generated."""
    names = {
        0: "<unk>",
        1: "<s>",
        2: "</s>",
        3: "[INST]",
        4: "[/INST]",
        11: "<pad>",
        24: "[AUDIO]",
        25: "[BEGIN_AUDIO]",
    }
    others = [
        token.value for token in SpecialTokens if token.value not in names.values() and "THINK" not in token.value
    ]
    names |= zip((rank for rank in range(60) if rank not in names), others, strict=False)
    spectrogram = {"num_mel_bins": 80, "hop_length": 160, "window_size": 600}
    tekken = {
        "config": {
            "pattern": r"\w+|\s|[^\w\s]",
            "num_vocab_tokens": 256,
            "default_vocab_size": 316,
            "default_num_special_tokens": 60,
            "version": "v7",
        },
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)
        ],
        "special_tokens": [
            {"rank": n, "token_str": names.get(n, f"<SPECIAL_{n}>"), "is_control": True} for n in range(60)
        ],
        "audio": {
            "sampling_rate": RATE,
            "frame_rate": 12.5,
            "audio_encoding_config": spectrogram,
            "chunk_length_s": 30.0,
        },
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    tiny.write_preprocessor(folder, **{**tf.WhisperFeatureExtractor().to_dict(), "processor_class": "VoxtralProcessor"})
    audio = {
        "hidden_size": 8,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_mel_bins": 80,
    }
    return tf.VoxtralConfig(audio_config=audio, text_config=text(range(316), eos_token_id=2), audio_token_id=24)


FAMILIES = {
    "Qwen2.5-VL": qwen2_5_vl,
    "Qwen3-VL": lambda: qwen3(tf.Qwen3VLConfig, {"deepstack_visual_indexes": [0, 1]}),
    "Qwen3-VL-MoE": lambda: qwen3(tf.Qwen3VLMoeConfig, {"deepstack_visual_indexes": [0]}, **EXPERTS),
    "Qwen3.5": lambda: qwen3(tf.Qwen3_5Config, **HYBRID),
    "Qwen2.5-Omni": omni,
    "Qwen2-Audio": qwen2_audio,
    "Gemma 3": gemma3,
    "Gemma 3n": gemma3n,
    "Gemma 4": lambda: gemma4(**PER_LAYER),
    "Gemma 4, two-way": lambda: gemma4(**WINDOWED, hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
    "InternVL": internvl,
    "Mistral 3": mistral3,
    "LLaVA-OneVision": onevision,
    "LLaVA": llava,
    "Voxtral": None,
}


def make_native(folder, family):
    torch.manual_seed(0)
    if family == "Voxtral":
        config = voxtral(folder)
    else:
        config, processor = FAMILIES[family]()
        processor.save_pretrained(folder)
    model = tf.AutoModelForMultimodalLM.from_config(config)
    for name, weight in model.named_parameters():  # Many start at zero or nearly, which would hide what media change.
        if weight.ndim > 1 and "language_model" not in name and "lm_head" not in name:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        elif not weight.any():
            weight.data.normal_(std=0.3)
    model.save_pretrained(folder)
    if family == "Qwen2.5-Omni":
        torch.save({}, folder / "spk_dict.pt")
    return str(folder)


def stock_of(folder):
    model = tf.AutoModelForMultimodalLM.from_pretrained(folder)
    return getattr(model, "thinker", model), tf.AutoProcessor.from_pretrained(folder)


def item(kind, seed):
    rng = np.random.default_rng(seed)
    if kind == "audio":
        return (tiny.tone(300 + 700 * seed, 0.4 + 0.1 * seed) * 32767).astype(np.int16) / np.float32(32768)
    pictures = [
        Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8)).resize((48 - 8 * seed, 32)) for _ in range(4)
    ]
    return pictures if kind == "video" else pictures[0]
