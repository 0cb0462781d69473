# A projector and LoRA together, on the data that `multi-token quickstart` wrote.
# multi-token train --config quickstart_lora
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: audio_whisper
    encoder: openai/whisper-tiny
    projector_width: 256
dataset_path: runs/quickstart/data/train.jsonl
eval_dataset_path: runs/quickstart/data/test.jsonl
output_dir: runs/quickstart_lora
lora_enable: true
lora_r: 8
lora_alpha: 16
learning_rate: 2.0e-4
projector_learning_rate: 1.0e-3
per_device_train_batch_size: 8
max_steps: 150
save_steps: 50
