# Stage 2 of 2: LoRA and the projector, on conversations. Sized for 4 GPUs, and not run at full size.
# torchrun --nproc_per_node 4 -m multi_token train --config mistral_7b_clip_stage2 --dataset_path DATA
model_lora_path: runs/mistral_7b_clip_stage1
output_dir: runs/mistral_7b_clip_stage2
lora_r: 64
lora_alpha: 128
lora_dropout: 0.05
learning_rate: 2.0e-4
projector_learning_rate: 2.0e-5
bf16: true
gradient_checkpointing: true
model_max_length: 2048
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_train_epochs: 1
warmup_steps: 0.03
objective: sft
