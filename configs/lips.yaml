# Short silent clips of a mouth, with the word that it says.
# multi-token train --config lips --dataset_path train.jsonl --output_dir runs/lips
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: video
    encoder: facebook/dinov2-small
    layer: 6
    frames: 12
    tokens: 4
    projector: temporal
    factor: 12  # One token for the whole clip.
    projector_width: 256
    processor_options: {size: {shortest_edge: 112}, crop_size: {height: 112, width: 112}}
pretrain_projectors: true
projector_learning_rate: 1.0e-3
per_device_train_batch_size: 16
max_steps: 300
objective: sft
