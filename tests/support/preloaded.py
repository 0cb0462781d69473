"""What a forked process would otherwise spend its first seconds on."""

import gc
from importlib import import_module

gc.set_threshold(100_000)
for name in (
    *("multi_token.api.training", "multi_token.api.answering", "multi_token.modalities.whisper", "processes"),
    *("transformers.models.llama.modeling_llama", "transformers.models.clip.modeling_clip", "matplotlib.figure"),
    *("transformers.models.whisper.modeling_whisper", "torch.distributed.fsdp", "torch._dynamo", "sacrebleu"),
    *("peft.tuners.lora.bnb", "matplotlib.backends.backend_agg", "transformers.models.clip.image_processing_pil_clip"),
):
    import_module(name)
gc.freeze()
