# Spoken words from a small vocabulary, such as the Free Spoken Digit Dataset.
# multi-token train --config digits --dataset_path train.jsonl --output_dir runs/digits
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: audio_whisper
    encoder: openai/whisper-tiny
    projector_width: 256
pretrain_projectors: true
projector_learning_rate: 1.0e-3
per_device_train_batch_size: 8
max_steps: 450
