"""Teaches a language model to tell a slow vibration from a fast one. The signal's encoder learns from scratch."""

import sys

import numpy as np

import multi_token

HERTZ = {"slow": 2, "fast": 9}


def recordings(count, seed):
    """Each is one second of three channels, at 64 Hz."""
    rng, seconds = np.random.default_rng(seed), np.arange(64)[:, None] / 64
    return [
        {"signals": [np.sin(2 * np.pi * (hertz * seconds + rng.random(3)))], "prompt": "How fast?", "answer": name}
        for name, hertz in HERTZ.items()
        for _ in range(count)
    ]


def main(base="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = multi_token.create(base, [{"builder": "signal", "channels": 3}])
    multi_token.train(model, recordings(30, seed=0), output_dir="runs/sensor", max_steps=150)
    print("Exact match:", multi_token.evaluate(model, recordings(5, seed=1), max_new_tokens=8)["exact_match"])


if __name__ == "__main__":
    main(*sys.argv[1:])
