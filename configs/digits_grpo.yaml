# Rewards alone improve a model that hears digits badly.
# multi-token train --config digits --dataset_path train.jsonl --max_steps 20 --output_dir runs/weak
# multi-token train --config digits_grpo --model_lora_path runs/weak --dataset_path train.jsonl --output_dir runs/rewarded
objective: grpo
reward_funcs: [exact_match]
max_completion_length: 3
pretrain_projectors: true
learning_rate: 1.0e-3
per_device_train_batch_size: 64  # Eight answers to each of eight clips.
max_steps: 120
