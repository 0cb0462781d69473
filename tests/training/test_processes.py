"""Training in processes of its own: several ranks, signals and kills."""

import importlib.util
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from processes import start_command
from serving_tools import wait_until
from tiny import train
from training_tools import SGD, VECTOR, history, pairs_of, weights

import multi_token
from multi_token.training.resume import saved_checkpoints

pytestmark = pytest.mark.slow

SCRIPT = tiny.ROOT / "scripts/train_model.py"


def write_recipe(folder, values):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(values))
    return str(folder / "recipe.yaml")


def two_ranks(folder, values, *, torchrun=False):
    """Without `torchrun` the ranks get the environment that it would give them, and start much sooner."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    flags, log = ["--config", write_recipe(folder, values)], folder / "0.log"
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    if torchrun or "deepspeed" in values:
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        start = ["torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1", "--master_port", port]
        with log.open("w") as file:
            command = [sys.executable, "-m", *start, SCRIPT, *flags]
            codes = [subprocess.run(command, env=os.environ | environment, stderr=file, timeout=300).returncode]
    else:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        ranks = [
            start_command(
                ["train", *flags],
                environment={**environment, "RANK": rank, "LOCAL_RANK": rank},
                log=folder / f"{rank}.log",
            )
            for rank in "01"
        ]
        for process in ranks:
            process.join(0 if ranks[0].exitcode else 120)
            process.kill()
        codes = [process.exitcode for process in ranks]
    assert set(codes) == {0}, log.read_text()[-6000:]
    engine = "FSDP" if "fsdp" in values else "DeepSpeed" if "deepspeed" in values else "DDP"
    assert f"2 processes, with {engine}" in log.read_text()
    return Path(values["output_dir"])


@pytest.fixture
def uneven(recipe, data, tmp_path):
    """With one row a rank, the steps pit text against a photo and a clip against a photo, in some order."""
    photo = tiny.row("<image>", "red", images=[str(data / "red.png")])
    rows = [
        photo,
        tiny.row("What?", "a much longer answer"),
        tiny.row("<speech>", "low", speech_audios=[str(data / "low.wav")]),
        tiny.row("red?", "no"),
    ]
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    return {
        **recipe,
        **SGD,
        "dataset_path": rows,
        "eval_dataset_path": recipe["dataset_path"],
        "per_device_eval_batch_size": 2,
        "save_steps": 1,
        "max_steps": 6,
    }


GRPO = {"objective": "grpo", "reward_funcs": ["cer"], "max_completion_length": 4, "per_device_train_batch_size": 16}
ENGINES = {
    "ddp": {},
    "ddp, projectors only": {"pretrain_projectors": True, "gradient_checkpointing": True},
    "fsdp": {"fsdp": True, "fsdp_config": "configs/fsdp.json"},
    "fsdp, every weight, tied and published in 16 bits": {
        "fsdp": True,
        "fsdp_config": "configs/fsdp.json",
        "lora_enable": False,
        "learning_rate": 0.01,
    },
    "ddp, grpo": GRPO,
    "fsdp, grpo": {**GRPO, "fsdp": True, "fsdp_config": "configs/fsdp.json"},
    "ddp, encoders": {"train_encoder": "lora", "encoder_learning_rate": 0.1},
    "fsdp, encoders": {
        "fsdp": True,
        "fsdp_config": "configs/fsdp.json",
        "train_encoder": "full",
        "encoder_learning_rate": 0.01,
    },
    **{
        f"{name}{', projectors only' * frozen}": {
            "deepspeed": f"configs/{name}.json",
            "pretrain_projectors": frozen,
            "optim": "adamw_torch",
            "learning_rate": 1e-3,
            "adam_epsilon": 1e-3,
        }
        for name in ("zero2", "zero3", "zero3_offload")
        for frozen in (False, True)
    },
}


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_give_the_weights_of_one(uneven, tmp_path, engine):
    if "zero" in engine and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    settings = {**uneven, **ENGINES[engine]}
    if "tied" in engine:
        settings["model_name_or_path"] = base = tiny.make_lm(tmp_path / "base", tie_word_embeddings=True)
        tiny.tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    alone = {key: value for key, value in settings.items() if key not in ("fsdp", "fsdp_config", "deepspeed")}
    one = train({**alone, "output_dir": str(tmp_path / "one"), "use_cpu": True})
    two = two_ranks(
        tmp_path,
        {
            **settings,
            "per_device_train_batch_size": settings["per_device_train_batch_size"] // 2,
            "output_dir": str(tmp_path / "two"),
        },
        torchrun=engine == "ddp, projectors only",
    )
    torch.testing.assert_close(weights(two), weights(one), atol=2e-5, rtol=1e-3)
    assert history(two, "eval_loss") == pytest.approx(history(one, "eval_loss"), abs=1e-3)
    assert history(two, "eval_cer") == history(one, "eval_cer")
    assert [path.name for path in saved_checkpoints(two)] == ["checkpoint-5", "checkpoint-6"]
    multi_token.load(two / "checkpoint-5")
    if engine in ("ddp", "zero3") or engine.startswith("fsdp"):
        finished = {key: value.clone() for key, value in weights(two).items()}
        tiny.unfinish(two, 5)
        two_ranks(
            tmp_path,
            {
                **settings,
                "per_device_train_batch_size": settings["per_device_train_batch_size"] // 2,
                "output_dir": str(two),
            },
        )
        torch.testing.assert_close(weights(two), finished, atol=1e-7, rtol=0)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_ranks_learn_preferences_stop_early_and_keep_the_best_as_one_does(lm, tmp_path, engine):
    settings = {
        **SGD,
        "model_name_or_path": lm(),
        "modalities": [VECTOR],
        "dataset_path": tiny.write_jsonl(tmp_path / "rows.jsonl", pairs_of(15)),
        "objective": "dpo",
        "validation_fraction": 0.2,
        "early_stopping_patience": 2,
        "greater_is_better": True,  # Of the loss, so that the best comes early.
        "eval_steps": 1,
        "max_steps": 30,
        "per_device_eval_batch_size": 2,
    }
    one = train({**settings, "per_device_train_batch_size": 12, "output_dir": tmp_path / "one", "use_cpu": True})
    two = {**settings, **ENGINES[engine], "per_device_train_batch_size": 6, "output_dir": str(tmp_path / "two")}
    two = two_ranks(tmp_path, two)
    assert history(two, "eval_loss") == pytest.approx(history(one, "eval_loss"), abs=1e-3)
    assert len(history(two, "eval_loss")) == 3
    torch.testing.assert_close(weights(two), weights(one / "checkpoint-1"), atol=2e-5, rtol=1e-3)


@pytest.fixture
def start(tmp_path):
    return lambda values: start_command(["train", "--config", write_recipe(tmp_path, values)])


def last_step(folder):
    return max((int(path.name[11:]) for path in saved_checkpoints(folder)), default=0)


def test_twenty_kills_at_random_moments_lose_nothing(recipe, start, tmp_path):
    settings = {
        **recipe,
        "max_steps": 80,
        "save_steps": 1,
        "lora_dropout": 0.1,
        "feature_cache_dir": str(tmp_path / "cache"),
    }
    folder, chooser, during_a_save = tmp_path / "killed", random.Random(0), 0
    for _ in range(20):
        before, process = last_step(folder), start({**settings, "output_dir": str(folder)})
        wait_until(lambda before=before: last_step(folder) > before)
        time.sleep(chooser.uniform(0, 0.1))
        process.kill()
        process.join()
        during_a_save += (folder / ".partial").exists()
        for checkpoint in folder.glob("checkpoint-*"):
            multi_token.load(checkpoint)
    assert during_a_save
    assert last_step(folder) < 80
    unbroken = train({**settings, "save_steps": 80, "output_dir": str(tmp_path / "unbroken")})
    resumed = train({**settings, "output_dir": str(folder)})
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(recipe, start, tmp_path, number):
    cache, folder = tmp_path / "cache", tmp_path / "out"
    process = start(
        {**recipe, "max_steps": 10**6, "save_steps": 10**6, "feature_cache_dir": str(cache), "output_dir": str(folder)}
    )
    wait_until(lambda: any(cache.glob("*/*.features")))  # The first step has begun.
    os.kill(process.pid, number)
    process.join(60)
    assert process.exitcode == 1
    assert not (folder / "multi_token.json").exists()
    multi_token.load(*saved_checkpoints(folder))
