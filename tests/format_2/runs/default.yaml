model_name_or_path: base
encoder_name_or_path: vit
dataset_path: runs/labels.jsonl
save_steps: 396
