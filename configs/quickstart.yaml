# A projector on the quickstart's data, by cross-entropy through the frozen language model.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
modalities:
  - builder: audio_whisper
    encoder: openai/whisper-tiny
    projector_width: 256
dataset_path: runs/quickstart/data/train.jsonl
pretrain_projectors: true
projector_learning_rate: 1.0e-3
per_device_train_batch_size: 8
max_steps: 220
logging_steps: 20
