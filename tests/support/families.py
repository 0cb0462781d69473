"""A tiny random model of the real class, with its preprocessor, for each family of encoder that the manual lists."""

import json
from pathlib import Path

import tiny
import torch
import transformers as tf

SMALL = {**tiny.LAYERS, "hidden_size": 24}
VISION = {**SMALL, "image_size": 32, "patch_size": 8}
TEXT = {**SMALL, "vocab_size": 310, "pad_token_id": 0, "max_position_embeddings": 64}
WAVE = {**SMALL, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
T5 = {"d_model": 24, "d_kv": 6, "d_ff": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 310}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
CODEC = {"num_filters": 4, "codebook_size": 16, "upsampling_ratios": [8, 5, 4, 2], "hidden_size": 24}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def pictures(name, **values):
    return lambda folder: tiny.write_preprocessor(folder, image_processor_type=f"{name}ImageProcessor", **values)


def sounds(name, **values):
    return lambda folder: getattr(tf, f"{name}FeatureExtractor")(**values).save_pretrained(folder)


def words(folder):
    tiny.make_tokenizer().save_pretrained(folder)


def amino_acids(folder):
    (vocabulary := Path(folder, "vocab.txt")).write_text(
        "\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"ACDE", "<mask>"])
    )
    tf.EsmTokenizer(str(vocabulary)).save_pretrained(folder)


def video_processor(folder):
    values = {"video_processor_type": "VJEPA2VideoProcessor", "do_center_crop": True, **CROPPED}
    Path(folder, "video_preprocessor_config.json").write_text(json.dumps(values))


VIT, WAV2VEC2 = pictures("ViT", **SQUARE), sounds("Wav2Vec2")
CONVNEXT = pictures("ConvNext", size={"shortest_edge": 32})
# Its name in the manual -> its builder, and the kind in tiny.py, or else its class, configuration and preprocessor.
FAMILIES = {
    "CLIP": ("image", "clip"),
    "SigLIP": ("image", "siglip"),
    "DINOv2": ("image", "dinov2"),
    "ViT": ("image", "vit"),
    "SigLIP 2": (
        "image",
        "Siglip2Model",
        {"text_config": TEXT, "vision_config": {**SMALL, "patch_size": 8, "num_patches": 16}},
        pictures("Siglip2", patch_size=8, max_num_patches=16),
    ),
    "DINOv2 with registers": ("image", "Dinov2WithRegistersModel", VISION, VIT),
    "ViT-MAE": ("image", "ViTMAEForPreTraining", {**VISION, "decoder_num_hidden_layers": 1}, VIT),
    "DeiT": ("image", "DeiTModel", VISION, VIT),
    "BEiT": ("image", "BeitModel", VISION, VIT),
    "I-JEPA": ("image", "IJepaModel", VISION, VIT),
    "Swin": ("image", "SwinModel", SWIN, VIT),
    "ConvNeXt": ("image", "ConvNextModel", {**STAGES, "num_stages": 2}, CONVNEXT),
    "ResNet": ("image", "ResNetForImageClassification", {**STAGES, "embedding_size": 8}, CONVNEXT),
    "BLIP": ("image", "BlipForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}, VIT),
    "Whisper": ("speech", "whisper"),
    "wav2vec2": ("speech", "wav2vec2"),
    "CLAP": ("sound", "clap"),
    "HuBERT": ("speech", "HubertModel", WAVE, WAV2VEC2),
    "WavLM": ("speech", "WavLMModel", WAVE, WAV2VEC2),
    "w2v-BERT": ("speech", "Wav2Vec2BertModel", SMALL, sounds("SeamlessM4T")),
    "AST": ("sound", "ASTModel", {**SMALL, "max_length": 64}, sounds("AST", max_length=64)),
    "EnCodec": ("sound", "EncodecModel", {**CODEC, "num_lstm_layers": 1}, sounds("Encodec")),
    "Mimi": (
        "speech",
        "MimiModel",
        {**SMALL, **CODEC, "num_key_value_heads": 4, "upsample_groups": 24, "num_quantizers": 2},
        sounds("Encodec"),
    ),
    "X-CLIP": ("video", "xclip"),
    "VideoMAE": ("video", "VideoMAEModel", {**VISION, "num_frames": 4}, pictures("VideoMAE", **CROPPED)),
    "ViViT": (
        "video",
        "VivitModel",
        {**SMALL, "image_size": 32, "num_frames": 4, "tubelet_size": [2, 8, 8]},
        pictures("Vivit", offset=True, rescale_factor=1 / 127.5, image_mean=[0.5] * 3, image_std=[0.5] * 3, **CROPPED),
    ),
    "TimeSformer": ("video", "TimesformerModel", {**VISION, "num_frames": 4}, pictures("VideoMAE", **CROPPED)),
    "V-JEPA 2": (
        "video",
        "VJEPA2Model",
        {**SMALL, "crop_size": 32, "patch_size": 8, "frames_per_clip": 4, "pred_num_hidden_layers": 1},
        video_processor,
    ),
    "BERT": ("document", "bert"),
    "RoBERTa": ("document", "RobertaForMaskedLM", TEXT, words),
    "ModernBERT": ("document", "ModernBertModel", TEXT, words),
    "T5": ("document", "T5ForConditionalGeneration", T5, words),
    "a T5 encoder saved alone": ("document", "T5EncoderModel", T5, words),
    "ESM": ("document", "EsmForMaskedLM", {**TEXT, "position_embedding_type": "rotary"}, amino_acids),
}


def make_family(folder, name):
    """The modality's settings: nothing but a builder and a folder."""
    builder, kind, *rest = FAMILIES[name]
    folder.mkdir(exist_ok=True)
    if not rest:
        return {"builder": builder, "encoder": tiny.make_encoder(folder, kind)}
    torch.manual_seed(0)
    model, (values, save_preprocessor) = getattr(tf, kind), rest
    model(model.config_class(**values)).save_pretrained(folder)
    save_preprocessor(folder)
    return {"builder": builder, "encoder": str(folder)}


SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
