"""Plugs in a projector, a loss and a metric, and keeps the step that is best by that metric.

To use the model elsewhere, name this file as a plugin:

    multi-token serve --model_lora_path runs/gated --plugin examples/own_projector_and_loss.py
"""

import sys

import numpy as np
import torch

import multi_token


@multi_token.register_projector("gated")
class Gated(multi_token.Projector):
    """Centres the features on their running mean, and maps each to a token through a gated layer."""

    class Settings(multi_token.Projector.Settings):
        momentum: float = 0.1

    def __init__(self, settings, feature_size, hidden_size):
        super().__init__(settings, feature_size, hidden_size)
        self.linear = torch.nn.Linear(feature_size, 2 * hidden_size)
        self.register_buffer("mean", torch.zeros(feature_size))

    def forward(self, items):
        if self.training:
            self.mean.lerp_(torch.cat(items).detach().mean(0), self.settings.momentum)
        return [torch.nn.functional.glu(self.linear(item - self.mean)) for item in items]


@multi_token.register_objective("focal")
class Focal(multi_token.Objective):
    """Cross-entropy that counts a token less, the better it is already predicted."""

    class Settings(multi_token.Objective.Settings):
        focal_gamma: float = 2.0

    def loss(self, model, batch):
        logits = model(**batch["inputs"]).logits.float()
        losses = torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="none")
        return ((1 - torch.exp(-losses)) ** self.settings.focal_gamma * losses).sum()


@multi_token.register_metric("cost", greater_is_better=False)
def cost(prediction, references, row):
    """Each row says what a wrong answer to it costs."""
    return 0 if prediction in references else row["penalty"]


def readings(count, seed):
    rng = np.random.default_rng(seed)
    return [
        {"vectors": [rng.normal(centre, 0.1).tolist()], "prompt": "Is it hot?", "answer": name, "penalty": penalty}
        for name, centre, penalty in (("yes", [3, 1], 5), ("no", [1, 3], 1))
        for _ in range(count)
    ]


def main(base="HuggingFaceTB/SmolLM2-135M-Instruct"):
    modality = {"builder": "vector", "size": 2, "projector": "gated", "projector_options": {"momentum": 0.2}}
    result = multi_token.train(
        multi_token.create(base, [modality]),
        readings(30, seed=0),
        eval_rows=readings(5, seed=1),
        objective="focal",
        focal_gamma=1.0,
        metric_for_best_model="cost",
        max_steps=40,
        eval_steps=4,
        output_dir="runs/gated",
    )
    print("Cost by step:", {entry["step"]: entry["eval_cost"] for entry in result.log_history if "eval_cost" in entry})
    return result


if __name__ == "__main__":
    main(*sys.argv[1:])
