# Satellite pictures with one label each, such as EuroSAT. The encoder learns, since it has seen few of their kind.
# multi-token train --config eurosat --dataset_path train.jsonl --output_dir runs/eurosat
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: image
    encoder: facebook/dinov2-small
    pooling: cls
    tokens: 2
    projector_width: 256
    # The pictures have 64 pixels a side, so a quarter of the usual patches is enough.
    processor_options: {size: {shortest_edge: 112}, crop_size: {height: 112, width: 112}}
train_encoder: full
encoder_learning_rate: 2.0e-5
augment: [flip, rotate]  # From above, no side is up.
learning_rate: 5.0e-4
projector_learning_rate: 1.0e-3
per_device_train_batch_size: 16
max_steps: 440
objective: sft
