import json
import random

import pytest
import sacrebleu
import scipy.stats
import tiny

import multi_token
from multi_token.evaluation.metrics import Comparison, baseline, by_class, share_of

DIFFERENT = (
    "12.50|1250 -5|5 1/2|12 1.2|1,2 .5|5 2²|22 50%|50 10:30|1030 we're|were C#|C A-|A Maße|Masse ?|! 温度-5|温度5"
)


def score(references, predictions):
    comparison = Comparison([[given] if isinstance(given, str) else given for given in references], predictions)
    return {name: comparison[name] for name in ("exact_match", "wer", "cer")}


@pytest.mark.parametrize("pair", [*DIFFERENT.split(), "1 2|12", "a part|apart", "3.5|3 5", "re-sign|resign"])
def test_different_numbers_and_words_stay_different(pair):
    reference, prediction = pair.split("|")
    scores = score([reference], [prediction])
    assert (scores["exact_match"], scores["wer"] > 0, scores["cer"] > 0) == (0, True, True)


@pytest.mark.parametrize(
    "pair",
    [
        "Seven.|seven",
        "12.50.|12.50",
        "It’s|it's",
        "−5|-5",
        "ＡＢＣ|abc",
        "well-known|well known",
        "'red'|red",
        "cafe\u0301|café",
        "你 好。|你好",
        "red|<think>blue?</think> Red",
    ],
)
def test_case_spacing_and_ordinary_punctuation_do_not_count(pair):
    reference, prediction = pair.split("|")
    assert score([reference], [prediction]) == {"exact_match": 1, "wer": 0, "cer": 0}


@pytest.mark.parametrize("reference", ["今天天气很好我们去公园", "今天 天气 很好 我们 去 公园"])
def test_a_script_without_spaces_is_scored_by_character(reference):
    assert score([reference], ["今天天气很好我们去花园"]) == {"exact_match": 0, "wer": 1 / 11, "cer": 1 / 11}


def test_the_nearest_reference_counts():
    scores = score([["a cat", "a red cat"], ["big dog", "one"]], ["A red cat.", "big fog"])
    assert scores == {"exact_match": 0.5, "wer": 1 / 5, "cer": 1 / 16}


def test_evaluate_answers_a_row_of_several_references_once(trained, tmp_path):
    rows = [{"image": tiny.png(), "caption": ["scarlet", "red"]}, {"image": tiny.png("blue"), "caption": ["navy"]}]
    scores = multi_token.evaluate(trained, rows, prompt="What is this?", predictions_path=tmp_path / "out")
    assert (scores["rows"], scores["exact_match"]) == (2, 0.5)
    assert [json.loads(line)["reference"] for line in (tmp_path / "out").open()] == [["scarlet", "red"], "navy"]


def sentences(seed, count=40):
    chooser = random.Random(seed)
    return [
        " ".join(chooser.choices(["the", "cat", "dog", "sat", "ran"], k=chooser.randint(4, 9))) + "."
        for _ in range(count)
    ]


def test_chrf_and_bleu_are_sacrebleus():
    first, second, answers = sentences(0), sentences(1), sentences(2)
    comparison = Comparison([[first[0]], *map(list, zip(first[1:], second[1:], strict=True))], answers)
    streams = [first, [None, *second[1:]]]
    assert comparison.usual_names == ["exact_match", "wer", "cer", "chrf", "bleu"]
    assert comparison["chrf"] == pytest.approx(sacrebleu.corpus_chrf(answers, streams).score)
    assert comparison["bleu"] == pytest.approx(sacrebleu.corpus_bleu(answers, streams).score)
    assert comparison["bleu"] > 1


def test_classes_are_scored_as_scikit_learn_does():
    wanted, given = ["Cat"] * 5 + ["dog"] * 3 + ["eel"], ["cat.", "cat", "dog", "dog", "hm", "dog", "dog", "cat", "cat"]
    comparison = Comparison([[text] for text in wanted], given)
    classes, confusion = by_class(comparison)
    assert confusion == {
        "labels": ["Cat", "dog", "eel", "(other)"],
        "matrix": [[2, 2, 0, 1], [1, 2, 0, 0], [1, 0, 0, 0], [0] * 4],
    }
    assert classes["Cat"] == {"rows": 5, "accuracy": 0.4, "precision": 0.5, "f1": pytest.approx(4 / 9)}
    assert comparison["macro_f1"] == pytest.approx(sum(own["f1"] for own in classes.values()) / 3)
    assert (*baseline(comparison, ["exact_match"]).values(),) == ("Cat", 5 / 9)


def test_intervals_are_wilsons_and_a_bootstraps():
    for right in (0, 81, 100):
        expected = scipy.stats.binomtest(right, 100).proportion_ci(method="wilson")
        assert share_of([n < right for n in range(100)]).interval() == pytest.approx(list(expected), abs=1e-6)
    one_word_each = Comparison([["a"]] * 400, ["a"] * 300 + ["b"] * 100)
    assert one_word_each.measure("wer").interval() == pytest.approx([0.25 - 0.042, 0.25 + 0.042], abs=0.006)


def test_scores_by_group_and_with_choices(trained, tmp_path):
    rows = [
        {"image": tiny.png(colour), "label": "red", "Camera": camera}
        for colour, camera in (("red", 1), ("blue", 2), ("red", 2))
    ]
    flags = {"prompt": "What is this?", "choices": ["red", "blue"], "predictions_path": tmp_path / "out"}
    scores = multi_token.evaluate(trained, rows, **flags, group_by="camera")
    assert {name: (own["rows"], own["exact_match"]) for name, own in scores["groups"].items()} == {
        "1": (1, 1),
        "2": (2, 0.5),
    }
    assert scores["intervals"].keys() == {"exact_match", "wer", "cer", "macro_f1"}
    assert json.loads((tmp_path / "out").read_text().splitlines()[1])["probabilities"]["blue"] > 0.9
    with pytest.raises(multi_token.MultiTokenError, match="no row has camra. Did you mean Camera"):
        multi_token.evaluate(trained, rows, **flags, group_by="camra")


def compared(references, predictions, kind=None):
    comparison = Comparison([[text] for text in references], predictions, kind=kind)
    return {name: comparison[name] for name in comparison.usual_names}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"sum": {"total": 12.0}, "shop": "Elm"}', (1, 1, 1)),
        ('{"shop": "Elm", "sum": {"total": 13}}', (0, 1, 0.5)),
        ('{"shop": "Elm", "sum": {"total": 12}', (0, 0, 0)),
        ("shop Elm sum total 12", (0, 0, 0)),
    ],
)
def test_json_is_compared_by_its_value(answer, expected):
    names = ("exact_match", "valid_json", "field_accuracy")
    assert compared(['{"shop": "Elm", "sum": {"total": 12}}'], [answer]) == dict(zip(names, expected, strict=True))


def test_numbers_are_scored_by_the_size_of_their_error():
    assert compared(["29", "1250"], ["29.00", "1,250"]) == {"exact_match": 1, "mae": 0, "r2": 1, "unparsable": 0}
    near, far, none = (compared(["100", "300"], [answer, "300"]) for answer in ("99", "900", "many"))
    assert (near["mae"], far["mae"], near["r2"]) == (0.5, 400, pytest.approx(1 - 1 / 20_000))
    assert (none["unparsable"], none["mae"]) == (0.5, 50)  # As if it had said the mean.


def test_tags_are_sets():
    scores = compared(["cat, dog", "dog, cat", "cat"], ["dog, cat", "bird", "cat, dog"])
    assert scores == pytest.approx({"exact_match": 1 / 3, "tag_precision": 3 / 5, "tag_recall": 3 / 5, "tag_f1": 3 / 5})
    assert compared(["cat, dog"], ["dog, cat"], "tags")["exact_match"] == 1
