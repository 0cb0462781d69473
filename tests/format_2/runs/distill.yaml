model_name_or_path: base
modalities:
- builder: speech
  encoder: whisper
  projector_width: 8
dataset_path: runs/spoken.jsonl
objective: distill
lora_r: 2
learning_rate: 0.01
adam_epsilon: 0.001
per_device_train_batch_size: 2
max_steps: 8
save_steps: 4
