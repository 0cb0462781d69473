# Adds hearing to SmolVLM. Only the new projector learns, so the model answers about photos exactly as before.
# Whisper's transcript is on. scripts/make_omni_rows.py writes the rows.
model_lora_path: HuggingFaceTB/SmolVLM-256M-Instruct
max_tiles: 1
modalities:
  - builder: speech
    encoder: openai/whisper-tiny
    transcript: true
    language: en
    projector: resampler
    tokens: 8
    projector_width: 256
pretrain_projectors: true
projector_learning_rate: 2.0e-3
per_device_train_batch_size: 4
max_steps: 220
objective: sft
