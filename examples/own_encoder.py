"""Adds a sense with an encoder of your own: here, the mean colour of a picture."""

import sys

import numpy as np
from PIL import Image

import multi_token


@multi_token.register_modality("colour")
class Colour(multi_token.Modality):
    media_type, feature_size = "image", 3

    def encode(self, items):
        return [np.asarray(image).mean((0, 1)) / 255 for image in items]


def main(base="HuggingFaceTB/SmolLM2-135M-Instruct"):
    rows = [
        {"image": Image.new("RGB", (8, 8), rgb), "prompt": "Which colour?", "answer": name}
        for level in range(130, 250, 6)
        for name, rgb in {"red": (level, 0, 0), "blue": (0, 0, level)}.items()
    ]
    model = multi_token.create(base, ["colour"])
    multi_token.train(model, rows, output_dir="runs/colour")
    print(model.chat("<colour> Which colour?", colours=[Image.new("RGB", (8, 8), "blue")], max_new_tokens=8))


if __name__ == "__main__":
    main(*sys.argv[1:])
