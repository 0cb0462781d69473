"""What shows the same thing stays on one side of a validation cut, and is reported when it does not."""

import pytest
import tiny
from PIL import Image
from row_tools import put

import multi_token
from multi_token.training.trainer import MultimodalTrainer


def window(start, seconds=1, file="talk.wav", key="speech_audios"):
    placeholder = "<speech>" if key == "speech_audios" else "<video>"
    return tiny.row(placeholder, f"at {start}", **{key: [{"path": file, "offset": start, "duration": seconds}]})


def is_flagged(model, training, validation):
    return any(
        "1 have media" in text for text in multi_token.check_data(model, training, eval_rows=validation)[1].warnings
    )


def test_overlapping_stretches_and_equal_pixels_draw_the_warning(model, lm, encoder, here):
    assert is_flagged(model, [window(0), window(1)], [window(0.5)])
    assert not is_flagged(model, [window(0), window(1)], [window(2)])
    watching = tiny.build(lm(), {"builder": "video", "encoder": encoder("clip"), "tokens": 1})
    clips = [[window(start, 0.8, "a.mp4", "videos")] for start in (0, 0.5, 1)]
    assert (is_flagged(watching, clips[0], clips[1]), is_flagged(watching, clips[0], clips[2])) == (True, False)
    put({"a.bmp": tiny.png("red", format="BMP")})
    for item, is_same in (("a.bmp", True), (Image.open("a.png"), True), ("b.png", False)):
        training, validation = ([tiny.row("<image>", "x", images=[image])] for image in ("a.png", item))
        assert is_flagged(model, training, validation) == is_same


@pytest.fixture
def held_out(lm, senses, monkeypatch):
    def cut(rows, **flags):
        found, model = [], tiny.build(lm(), senses["images" in rows[0]])
        monkeypatch.setattr(MultimodalTrainer, "train", lambda self, **_: found.extend(self.eval_dataset.places))
        multi_token.train(model, rows, **flags, objective="sft", max_steps=1)
        return [rows[place.record] for _, place in found]

    return cut


def test_stretches_that_overlap_stay_on_one_side(held_out, here):
    rows = [window(start + step / 10, 0.5) for start in range(4) for step in range(3)]
    starts = [row["speech_audios"][0]["offset"] for row in held_out(rows, validation_fraction=0.2)]
    assert (len(starts), len(set(map(int, starts)))) == (3, 1)


def test_a_group_stays_on_one_side(held_out, here):
    rows = [{**tiny.row("<image>", "ab"[n % 2], images=[tiny.png((n, 0, 0))]), "Speaker": n // 6} for n in range(30)]
    speakers = [row["Speaker"] for row in held_out(rows, validation_group="speaker")]
    assert (len(speakers), len(set(speakers))) == (6, 1)
    with pytest.raises(multi_token.MultiTokenError, match="row 1: It has nothing under voice"):
        held_out(rows, validation_group="voice")
