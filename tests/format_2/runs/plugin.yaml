plugin: runs/plugin.py
model_name_or_path: base
modalities:
- halves
dataset_path: runs/labels.jsonl
lora_r: 2
learning_rate: 0.01
adam_epsilon: 0.001
per_device_train_batch_size: 2
max_steps: 8
save_steps: 4
