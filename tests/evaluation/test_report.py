"""The page that `evaluate --report` writes."""

import tiny

import multi_token
from multi_token.evaluation import report

MARKUP = '<img src=x onerror="document.title=1"></td>{{ 7 * 7 }}'


def test_it_opens_offline_with_the_worst_rows_first_and_text_as_text(page, trained, tmp_path):
    rows = [{**tiny.row("<image> What is this?", "red", images=[tiny.png()]), "kind": MARKUP}] * 3
    rows += [tiny.row("What is this? <speech>", MARKUP, speech_audios=[tiny.wav(200, 0.7)])]
    multi_token.evaluate(trained, rows, report=tmp_path / "report.html", group_by="kind", max_new_tokens=4)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert page.title() == "Scores on rows"
    assert "75.0%" in page.inner_text("#scores")
    assert page.locator("#confusion tbody td:not(:empty)").all_inner_texts() == ["1", "3"]
    assert page.locator("#rows tbody tr").first.locator(".text").all_inner_texts() == ["What is this?", MARKUP, "low"]
    assert page.eval_on_selector_all("img", "all => all.map(one => one.naturalWidth)") == [40] * 3
    seconds = "one => new Promise(done => { one.onloadedmetadata = () => done(one.duration); one.load(); })"
    assert 0.6 < page.eval_on_selector("audio", seconds) < 0.9
    assert all(url.startswith(("file:", "data:")) for url in fetched)


def test_its_size_is_bounded(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MOST_ROWS", 5)
    monkeypatch.setattr(report, "MEDIA_BYTES", 1)
    rows = [tiny.row("<image>", f"word {n}", images=[tiny.png()]) for n in range(30)]
    multi_token.evaluate(trained, rows, report=tmp_path / "report.html", max_new_tokens=1, no_shuffled=True)
    text = (tmp_path / "report.html").read_text()
    assert ("The 5 worst of 30 rows" in text, text.count("<figure>"), text.count("<img")) == (True, 5, 1)


def test_a_stranger_can_read_it_on_a_phone(page, trained, tmp_path):
    rows = [tiny.row("<image> What is this?", answer, images=[tiny.png()]) for answer in ("red", "red", "blue")]
    dataset = tiny.write_jsonl(tmp_path / "holiday.jsonl", [{**row, "images": ["a.png"]} for row in rows])
    (tmp_path / "a.png").write_bytes(tiny.png())
    multi_token.evaluate(trained, dataset, report=tmp_path / "report.html", max_new_tokens=4)
    page.set_viewport_size({"width": 360, "height": 720})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("h1") == f"{trained.name} on holiday.jsonl"
    assert page.inner_text("#verdict").startswith("2 of 3 answers are exactly right")
    assert "beside 66.7% for always answering “red”. So few rows cannot tell" in page.inner_text("#verdict")
    assert "The share of rows whose answer is right." in page.inner_text("#scores")
    assert page.locator("#rows .verdict").all_inner_texts() == ["Wrong", "Right", "Right"]
    edges = page.eval_on_selector_all("#rows td, #scores td", "all => all.map(td => td.getBoundingClientRect().right)")
    assert max(edges) <= 360
