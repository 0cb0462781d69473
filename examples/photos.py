"""Teaches a language model the kinds of photo in a folder, and asks it about one.

    python examples/photos.py photos new.jpg

`photos` holds a folder for each kind, such as photos/daisy and photos/rose.
"""

import sys

import multi_token


def main(folder, photo, base="HuggingFaceTB/SmolLM2-135M-Instruct", encoder="facebook/dinov2-small"):
    model = multi_token.create(base, [{"builder": "image", "encoder": encoder}])
    multi_token.train(model, folder, output_dir="runs/photos")
    print(model.chat("Write a sentence about <image>.", images=[photo], max_new_tokens=30))
    (answer,) = model.predict([{"image": photo}])
    print(f"Confidence: {answer.confidence:.2f}. Unfamiliar: {answer.unfamiliar}. Label: {answer.text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
