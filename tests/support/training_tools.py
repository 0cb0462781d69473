"""What the tests of training share."""

import json

from safetensors.torch import load_file

from multi_token.training.trainer import MultimodalTrainer

SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def weights(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()} | {
        key: value for file in folder.glob("lm/*.safetensors") for key, value in load_file(file).items()
    }


def history(folder, key="loss"):
    return [
        entry[key] for entry in json.loads((folder / "trainer_state.json").read_text())["log_history"] if key in entry
    ]


def count_steps(monkeypatch):
    """A list that gains the number of every step that is trained."""
    steps, real = [], MultimodalTrainer.training_step
    monkeypatch.setattr(
        MultimodalTrainer,
        "training_step",
        lambda self, *args: steps.append(self.state.global_step) or real(self, *args),
    )
    return steps


VECTOR = {"builder": "vector", "size": 2}


def pairs_of(count):
    rows = [{"vector": [n % 2, 1 - n % 2 + n / 500], "prompt": "Hi?"} for n in range(count)]
    return [{**row, "chosen": ("red", "blue")[n % 2], "rejected": ("blue", "red")[n % 2]} for n, row in enumerate(rows)]
