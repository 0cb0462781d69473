"""A modality written against release 0.2. The run beside this file holds its hash, so it must never change."""

import numpy as np

import multi_token
from multi_token.modalities.segments import FeatureRows

LEVELS = 255


@multi_token.register_modality("halves")
class Halves(multi_token.Modality):
    """Uses the members that release 0.2 added to the contract."""

    media_type = "image"
    feature_size = 3
    defaults = {"placeholder": "<image>", "data_key": "images", "projector_width": 8, "normalize_features": False}

    def fit(self, items):
        assert all(image.mode == "RGB" for image in items)

    def count_rows(self, item):
        return 2

    def note(self, item):
        return "high" if item.height > item.width else "low"

    def lay_out(self, rows, note):
        return [FeatureRows(0, 1), note, FeatureRows(1, rows)]

    def encode(self, items):
        halves = [np.array_split(np.asarray(image), 2) for image in items]
        return [np.stack([half.mean((0, 1)) / LEVELS for half in pair]) for pair in halves]
