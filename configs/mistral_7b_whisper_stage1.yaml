# Stage 1 of 2: the projector alone, on speech with its transcript. Sized for 4 GPUs, and not run at full size.
# torchrun --nproc_per_node 4 -m multi_token train --config mistral_7b_whisper_stage1 --dataset_path DATA
model_name_or_path: mistralai/Mistral-7B-Instruct-v0.3
modalities:
  - builder: audio_whisper
    encoder: openai/whisper-small
    projector_width: 4096
output_dir: runs/mistral_7b_whisper_stage1
pretrain_projectors: true
projector_learning_rate: 1.0e-3
bf16: true
gradient_checkpointing: true
model_max_length: 2048
per_device_train_batch_size: 16
gradient_accumulation_steps: 2
num_train_epochs: 1
warmup_steps: 0.03
objective: sft
