"""Improves a model from a function that checks its answers. The rows of that second run have no answers."""

import sys

import numpy as np

import multi_token


def readings(count, seed):
    return [
        {"vector": [degrees, 1], "prompt": "Is it hot?"} for degrees in np.random.default_rng(seed).normal(size=count)
    ]


def is_right(completions, vector, **others):
    return [text == ("yes" if reading[0] > 0 else "no") for text, reading in zip(completions, vector, strict=True)]


def main(base="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = multi_token.create(base, [{"builder": "vector", "size": 2}])
    # Random answers teach only which words to use. Rewards can choose only among what the model sometimes says.
    guesses = [{**row, "answer": ("yes", "no")[number % 2]} for number, row in enumerate(readings(400, seed=0))]
    multi_token.train(model, guesses, objective="sft", pretrain_projectors=True, max_steps=40)
    multi_token.train(
        model,
        readings(400, seed=1),
        objective="grpo",
        reward_funcs=[is_right],
        max_completion_length=4,
        pretrain_projectors=True,
        per_device_train_batch_size=64,
        projector_learning_rate=1e-3,
        max_steps=40,
    )
    new = readings(50, seed=2)
    answers = [answer.text for answer in model.predict(new, max_new_tokens=4)]
    print("Right:", np.mean(is_right(answers, [row["vector"] for row in new])))


if __name__ == "__main__":
    main(*sys.argv[1:])
