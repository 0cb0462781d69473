"""What FSDP and ZeRO-3 need beyond what Trainer does for them."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

from multi_token import compat
from multi_token.loading.description import is_adapter_weight


def is_sharded(arguments: TrainingArguments) -> bool:
    """By a flag, or by the configuration of `accelerate launch`."""
    launched = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    return bool(arguments.fsdp or arguments.deepspeed or launched)


def enable_fsdp_on_cpu(accelerator: Accelerator, arguments: TrainingArguments) -> None:
    """accelerate turns FSDP into DDP on a CPU, without a word, though torch can shard there."""
    if arguments.fsdp and accelerator.state.distributed_type == DistributedType.MULTI_CPU:
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
        accelerator.state.distributed_type = DistributedType.FSDP


def is_zero3(arguments: TrainingArguments) -> bool:
    return bool(arguments.deepspeed) and arguments.hf_deepspeed_config.is_zero3()


def shard_for_zero3(model: nn.Module, arguments: TrainingArguments) -> None:
    """One weight at a time. DeepSpeed itself would first move them all to the device."""
    import deepspeed

    offload = arguments.hf_deepspeed_config.config["zero_optimization"].get("offload_param", {"device": "none"})
    sizes = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "offload_param": offload}}
    deepspeed.zero.Init(model, config_dict_or_path=sizes, dtype=model.dtype)


def converted_in_a_file(lm: nn.Module, dtype: torch.dtype, arguments: TrainingArguments) -> None:
    """Brings the weights to `dtype` in a file that all ranks map, so that none holds them before it shards."""
    weights = [
        weight for name, weight in lm.named_parameters() if weight.dtype != dtype and not is_adapter_weight(name)
    ]
    sizes = [weight.numel() for weight in weights]
    file = Path(arguments.output_dir, ".converted")
    if not weights:
        return
    if arguments.should_save:
        with file.open("wb") as converted:
            for weight in weights:
                converted.write(weight.detach().to(dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
    arguments.distributed_state.wait_for_everyone()
    for weight, mapped in zip(
        weights, torch.from_file(str(file), False, sum(sizes), dtype=dtype).split(sizes), strict=True
    ):
        weight.data = mapped.view(weight.shape)
    arguments.distributed_state.wait_for_everyone()
    if arguments.should_save:
        file.unlink()


def gather_weights(model: nn.Module, wanted: Callable[[str], bool], *, keep: bool) -> dict[str, Tensor]:
    """Every rank must call this. One that does not `keep` them holds one at a time."""
    for module in model.modules():
        if isinstance(module, FSDPModule):  # An evaluation leaves it whole, in memory that one rank's save would free.
            module.reshard()
    weights, gathered = {}, {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if wanted(name := compat.unwrapped_name(name)):
            if parameter not in gathered:  # Tied weights stay one.
                gathered[parameter] = _whole(parameter) if keep else _whole(parameter).sum()  # Is it finite?
            weights[name] = gathered[parameter]
    return weights


@torch.no_grad()
def _whole(parameter: nn.Parameter) -> Tensor:
    if isinstance(parameter, DTensor):
        return parameter.full_tensor().cpu()
    if compat.is_zero3_shard(parameter):
        from deepspeed import zero

        with zero.GatheredParameters([parameter]):
            return parameter.detach().to("cpu", copy=True)
    return parameter.detach().cpu()
