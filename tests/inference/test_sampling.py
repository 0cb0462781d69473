import pytest
import torch
import transformers as tf

from multi_token.inference.sampler import Draw, Sampler, choose
from multi_token.settings.sampling import SamplingOptions


def sampler(**options):
    return Sampler(SamplingOptions.parse({"seed": 0, **options}))


def drawn(logits, count, **options):
    one = sampler(**options)
    return torch.tensor(choose(logits.expand(count, -1).clone(), [Draw(one, place) for place in range(count)]))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0]),
        ({"repetition_penalty": 2}, [2, 3]),
        ({"presence_penalty": 0.15}, [1, 1]),
        ({"frequency_penalty": 0.04}, [1, 1]),
        ({"logit_bias": {3: 2}}, [3, 3]),
    ],
)
def test_each_penalty_has_its_effect_also_after_a_draft(options, expected):
    one, logits = sampler(**options), torch.tensor([[2.0, 1.9, 1.8, 1.1]] * 2)
    one.adjust(logits, [1], [0, 0, 0], [2])
    assert choose(logits, [Draw(one, 3), Draw(one, 4)]) == expected


WARPERS = {
    "temperature": tf.TemperatureLogitsWarper,
    "top_k": tf.TopKLogitsWarper,
    "top_p": tf.TopPLogitsWarper,
    "min_p": tf.MinPLogitsWarper,
    "typical_p": tf.TypicalLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.25},
        {"temperature": 4.0},
        {"temperature": 1.0, "top_k": 3},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.4},
        {"temperature": 1.0, "typical_p": 0.4},
        {"temperature": 2.0, "top_k": 8, "top_p": 0.7, "min_p": 0.3},
        {"temperature": 2.0, "top_k": 10, "top_p": 0.8, "min_p": 0.1, "typical_p": 0.6},
    ],
)
def test_tokens_are_drawn_with_the_odds_that_transformers_gives(options):
    generator, logits = torch.Generator().manual_seed(0), torch.full((1, 1_100), -60.0)
    logits[0, torch.randperm(1_100, generator=generator)[:11]] = torch.randn(11, generator=generator)
    logits[0, -1], expected = 0.5, logits
    for name, value in options.items():
        expected = WARPERS[name](value)(None, expected)
    count = 400 if "typical_p" in options else 3_000
    found, expected = drawn(logits, count, **options).bincount(minlength=1_100) / count, expected[0].softmax(0)
    torch.testing.assert_close(found, expected, atol=1.7 / count**0.5, rtol=0)
    assert not found[expected == 0].any()


def test_a_seed_gives_the_same_tokens_whatever_runs_beside_it():
    logits = torch.randn(40, 3_000, generator=torch.Generator().manual_seed(0))
    kinds = [
        {},
        {"temperature": 1, "top_p": 0.3},
        {"temperature": 2, "top_k": 50},
        {"temperature": 1, "typical_p": 0.5},
    ]
    draws = [Draw(sampler(**kinds[row % 4], seed=row - 20), 7) for row in range(40)]
    together = choose(logits + 1e-5 * torch.randn_like(logits), draws)
    assert together == [choose(logits[row : row + 1].clone(), [draw])[0] for row, draw in enumerate(draws)]
