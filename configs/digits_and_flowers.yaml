# Two senses in one model. Rows may hold a clip, a photo, both or neither.
# multi-token train --config digits_and_flowers --dataset_path digits.jsonl flowers.jsonl both.jsonl --output_dir OUT
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: audio_whisper
    encoder: openai/whisper-tiny
    projector_width: 256
  - builder: image
    encoder: facebook/dinov2-small
    pooling: cls
    tokens: 4
    projector_width: 256
lora_r: 8
lora_alpha: 16
learning_rate: 3.0e-4
projector_learning_rate: 1.0e-3
per_device_train_batch_size: 8
max_steps: 420
objective: sft
