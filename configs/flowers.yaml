# Photos with one label each, such as TensorFlow's flower photos.
# multi-token train --config flowers --dataset_path train.jsonl --output_dir runs/flowers
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: image
    encoder: facebook/dinov2-small
    pooling: cls
    tokens: 4
    projector_width: 256
pretrain_projectors: true
projector_learning_rate: 1.0e-3
per_device_train_batch_size: 8
max_steps: 440
