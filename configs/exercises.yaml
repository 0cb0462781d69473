# Windows of a wearable's accelerometer and gyroscope, with one label each.
# multi-token train --config exercises --dataset_path train.jsonl --output_dir runs/exercises
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: signal
    pooling: mean
    tokens: 2
    projector_width: 256
# Each person moves at their own pace and size, and wears the watch at their own angle.
augment: {jitter: 0.1, scale: 0.35, stretch: 0.25, shift: 0.35, mix: 0.2}
learning_rate: 5.0e-4
projector_learning_rate: 1.0e-3
encoder_learning_rate: 3.0e-3
per_device_train_batch_size: 16
max_steps: 500
objective: sft
