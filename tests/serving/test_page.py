"""The web page, in headless Chromium."""

import io
import json
import re

import av
import numpy as np
import pytest
import soundfile
import tiny
from playwright.sync_api import expect
from serving_tools import gate, running, wait_until

import multi_token
from multi_token.evaluation.metrics import Comparison

pytestmark = pytest.mark.slow

CHAT = "**/v1/chat/completions"
ENDLESS = {"logit_bias": {2: -100, 4: -100, 100: 50}, "max_new_tokens": 400}


@pytest.fixture(scope="module")
def server(trained):
    with running(trained) as started:
        yield started


@pytest.fixture
def endless(trained):
    """Its answers do not end, and it takes a step only for a permit."""
    with multi_token.serve(trained, block=False, port=0, drafts=False, **ENDLESS) as started:
        started.permits = gate(started)
        yield started
        started.permits.release(10_000)


def visit(page, server):
    """Gives a list that gains the body of each question."""
    sent = []
    page.on("request", lambda request: sent.append(request.post_data_json) if "completions" in request.url else None)
    page.goto(server.url)
    expect(page.locator("#hint")).to_contain_text("This model takes")
    return sent


def attach(page, **files):
    page.set_input_files(
        "#files",
        [
            {"name": name.replace("_", "."), "mimeType": "image/png", "buffer": content}
            for name, content in files.items()
        ],
    )


def say(page, text):
    page.fill("#text", text)
    page.press("#text", "Enter")


def answered(page, count=1):
    expect(page.locator(".assistant[data-status=done]")).to_have_count(count)


def kinds_in(body):
    return [part.get("modality", part.get("text")) for part in body["messages"][-1]["content"]]


def audio_only_webm():
    with av.open(file := io.BytesIO(), "w", format="webm") as container:
        stream, frame = (
            container.add_stream("libopus", rate=48_000),
            av.AudioFrame.from_ndarray(tiny.tone(rate=48_000)[None], "flt", "mono"),
        )
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def test_a_photo_and_a_dropped_clip_are_answered_and_text_stays_text(page, server):
    visit(page, server)
    attach(page, a_png=tiny.png("blue"))
    say(page, "What is this?")
    expect(page.locator(".assistant p")).to_have_text("blue")
    expect(page.locator(".assistant small")).to_contain_text("first token in")
    page.click("#new")
    drop = """bytes => {
        const given = new DataTransfer();
        given.items.add(new File([new Uint8Array(bytes)], 'a'));
        return given;
    }"""
    page.dispatch_event("body", "drop", {"dataTransfer": page.evaluate_handle(drop, list(tiny.wav(2000, 0.3)))})
    say(page, "What is this?")
    expect(page.locator(".assistant p")).to_have_text("high")
    say(page, "<b>bold</b>")
    expect(page.locator(".user p").last).to_have_text("<b>bold</b>")


def test_the_chat_and_the_draft_return_after_a_reload_and_new_chat_can_be_undone(page, server):
    sent = visit(page, server)
    attach(page, a_png=tiny.png("blue"))
    say(page, "What is this?")
    answered(page)
    page.fill("#text", "half")
    attach(page, b_wav=tiny.wav())
    expect(page.locator("#attachments audio")).to_be_attached()

    def is_all_there():
        expect(page.locator(".assistant p")).to_have_text("blue")
        expect(page.locator("#text")).to_have_value("half")
        expect(page.locator(".user img, #attachments audio")).to_have_count(2)

    page.reload()
    is_all_there()
    page.click("#new")
    expect(page.locator(".turn, .attachment")).to_have_count(0)
    expect(page.locator("#text")).to_have_value("")
    page.click("#undo")
    is_all_there()
    page.click("#send")
    answered(page, 2)
    assert (sent[1]["messages"][0], kinds_in(sent[1])) == (sent[0]["messages"][0], ["half ", "audio_whisper"])


def test_retry_edit_and_copy(page, server):
    sent = visit(page, server)
    say(page, "What is this?")
    answered(page)
    page.click("text=Copy")
    assert page.evaluate("navigator.clipboard.readText()") == "this <sensor>"
    with page.expect_response(CHAT):
        page.click("text=Retry")
    answered(page)
    assert (sent[1]["messages"], sent[1]["temperature"] > 0, "temperature" in sent[0]) == (
        sent[0]["messages"],
        True,
        False,
    )
    page.click("text=Edit")
    expect(page.locator("#text")).to_have_value("What is this?")
    say(page, "red")
    answered(page)
    assert (len(sent[2]["messages"]), kinds_in(sent[2])) == (1, ["red"])


def test_the_content_decides_a_files_kind_and_every_picture_has_a_thumbnail(page, server):
    sent = visit(page, server)
    attach(page, a_webm=audio_only_webm(), b_heic=tiny.png(format="HEIF"), c_tif=tiny.png(format="TIFF"))
    expect(page.locator(".attachment.good")).to_have_count(3)
    assert page.evaluate("Promise.all([...document.images].map(one => one.decode().then(() => one.naturalWidth)))") == [
        40,
        40,
    ]
    say(page, "?")
    answered(page)
    assert kinds_in(sent[0]) == ["image", "image", " ? ", "audio_whisper"]


def test_a_bad_file_is_named_and_marked_as_soon_as_it_is_attached(page, server):
    sent = visit(page, server)
    attach(
        page,
        good_png=tiny.png(),
        notes_txt=b"Some notes.",
        film_mp4=tiny.video(),
        cut_jpg=tiny.png(size=(400, 400), format="JPEG")[:900],
    )
    reasons = ["notes.txt.*a text file, and this model takes", "film.mp4.*a video, and", "cut.jpg.*damaged"]
    expect(page.locator(".attachment.bad")).to_have_text(list(map(re.compile, reasons)))
    say(page, "What is this?")
    expect(page.locator("#error")).to_contain_text("notes.txt cannot be sent")
    for name in ("notes.txt", "film.mp4", "cut.jpg"):
        page.click(f"[aria-label='Remove {name}']")
    expect(page.locator("#error")).to_be_hidden()
    assert not sent
    page.click("#send")
    expect(page.locator(".assistant p")).to_have_text("red")


def test_only_an_accepted_turn_enters_the_history(page, server):
    sent = visit(page, server)
    page.route(CHAT, lambda _: None, times=1)  # A slow link.
    say(page, "x" * 600)
    expect(page.locator(".user")).to_be_visible()
    page.fill("#text", "What is this?")
    page.click("#stop")
    expect(page.locator(".assistant small")).to_have_text("not sent")
    page.press("#text", "Enter")
    expect(page.locator(".assistant p").last).to_have_text("this <sensor>")
    answered(page)
    assert len(sent[-1]["messages"]) == 1
    say(page, "y" * 600)
    expect(page.locator("#error")).to_contain_text("context holds")
    expect(page.locator("#text")).to_have_value("y" * 600)


def test_the_key(page, trained):
    with running(trained, api_key="secret") as locked:
        page.goto(locked.url)
        expect(page.locator("#error")).to_have_text("This server needs an API key.")
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.locator("#error")).to_have_text("That key is wrong.")
        expect(page.locator("#key")).to_be_focused()
        page.fill("#key", "  secret ")
        attach(page, a_png=tiny.png("blue"))
        page.fill("#text", "What is this?")
        page.click("#send")
        expect(page.locator(".assistant p")).to_have_text("blue")
        page.reload()
        expect(page.locator("#model")).to_have_text("trained")
        (other := page.context.new_page()).goto(locked.url)
        expect(other.locator("#key")).to_be_visible()


def test_a_server_that_goes_away_leaves_the_partial_answer_and_the_draft(page, endless):
    visit(page, endless)
    endless.permits.release(3)
    say(page, "red")
    expect(page.locator(".assistant p")).to_have_text(re.compile("^...$"))
    page.fill("#text", "next")
    waitress = endless._waitress
    waitress.trigger.pull_trigger(lambda: [one.handle_close() for one in list(waitress.active_channels.values())])
    expect(page.locator("#error")).to_contain_text("unreachable")
    expect(page.locator(".assistant p")).to_have_text(re.compile("^...$"))
    expect(page.locator("#text")).to_have_value("next")
    endless.permits.release(100)
    endless.stop()
    page.click("#send")
    expect(page.locator("#text")).to_have_value("next")
    expect(page.locator("#error")).to_contain_text("unreachable")


def test_what_is_shown_is_what_is_sent(page, server):
    sent, text = visit(page, server), "<speech> and the <image> tag?"
    attach(page, a_wav=tiny.wav(), b_png=tiny.png())
    say(page, text)
    answered(page)
    assert kinds_in(sent[0]) == ["image", f" {text} ", "audio_whisper"]
    assert page.evaluate(
        "[...document.querySelector('.user').children].map(one => one.textContent || one.tagName)"
    ) == ["IMG", text, "AUDIO"]


def test_a_new_message_scrolls_into_view_and_a_reader_above_is_left_there(page, endless):
    visit(page, endless)
    say(page, "red\n" * 60)
    expect(page.locator(".assistant")).to_be_in_viewport()
    page.evaluate("document.getElementById('log').scrollTop = 0")
    endless.permits.release(20)
    expect(page.locator(".assistant p")).to_have_text(re.compile(".{15}"))
    assert page.evaluate("document.getElementById('log').scrollTop") == 0
    page.keyboard.press("Escape")
    expect(page.locator(".assistant small")).to_have_text("stopped")
    say(page, "blue")
    expect(page.locator(".user").last).to_be_in_viewport()


def test_a_double_click_is_one_action(page, endless):
    sent = visit(page, endless)
    endless.permits.release(2)
    page.fill("#text", "red")
    page.dblclick("#send", delay=60)
    expect(page.locator(".assistant[data-status=answering]")).to_be_visible()
    page.fill("#text", "draft")
    page.dblclick("#stop", delay=60)
    expect(page.locator(".assistant small")).to_have_text("stopped")
    wait_until(lambda: endless.service.engine.scheduler.running[0].completion.cancelled)
    expect(page.locator("#text")).to_have_value("draft")
    assert len(sent) == 1


WATCH_MICROPHONE = """
const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
window.tracks = [];
navigator.mediaDevices.getUserMedia = async (wanted) => {
    const stream = await open(wanted);
    tracks.push(...stream.getTracks());
    return stream;
};
"""


def record(page, milliseconds):
    page.dblclick("#record")
    expect(page.locator("#record")).to_have_text("End recording")
    wait_until(lambda: page.evaluate("tracks.length"))
    page.wait_for_timeout(milliseconds)


def test_enter_while_recording_sends_the_clip_and_turns_the_microphone_off(page, server):
    page.add_init_script(WATCH_MICROPHONE)
    sent = visit(page, server)
    page.fill("#text", "What is this?")
    record(page, 700)
    page.keyboard.press("Enter")
    answered(page)
    assert kinds_in(sent[0]) == ["What is this? ", "audio_whisper"]
    assert page.evaluate("tracks.map(track => track.readyState)") == ["ended"]


def test_real_speech_from_the_microphone_is_understood(launch, shared, tmp_path):
    row = json.loads((shared / "data/sentences/train.jsonl").open().readlines()[1])
    samples, rate = soundfile.read(shared / "data/sentences" / row["speech_audios"][0])
    soundfile.write(tmp_path / "speech.wav", np.pad(samples, (rate, 0)), rate)
    with (
        running("smol-omni") as server,
        launch(f"--use-file-for-fake-audio-capture={tmp_path}/speech.wav%noloop").new_page() as page,
    ):
        page.add_init_script(WATCH_MICROPHONE)
        sent = visit(page, server)
        record(page, 1500 + 1000 * len(samples) / rate)
        say(page, "Repeat what is said.")
        answered(page)
        assert Comparison([[row["messages"][1]["content"]]], [page.inner_text(".assistant p")])["wer"] < 0.35
        attach(page, question_wav=(tmp_path / "speech.wav").read_bytes())
        page.click("#send")
        wait_until(lambda: page.wait_for_timeout(50) or len(sent) == 2)
        assert kinds_in(sent[1]) == ["", "speech"]  # Alone it may be a question, so none is added.


def test_the_keyboard_is_enough_and_a_small_screen_stays_usable(page, endless):
    page.set_viewport_size({"width": 320, "height": 568})
    visit(page, endless)
    attach(page, a_png=tiny.png(), b_png=tiny.png("blue"), c_wav=tiny.wav(), **{"long" * 30 + "_txt": b"text"})
    expect(page.locator(".attachment.good")).to_have_count(3)
    height = page.locator("#text").bounding_box()["height"]
    page.fill("#text", "red\n" * 20)
    page.press("#text", "Enter")
    expect(page.locator("#error")).to_contain_text("cannot be sent")
    assert page.locator("#text").bounding_box()["height"] > 1.5 * height
    assert page.locator("#log").bounding_box()["height"] > 130
    assert page.locator("html, main, #attachments").evaluate_all(
        "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    )
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    page.press(".bad button", "Enter")
    expect(page.locator("#text")).to_be_focused()
    endless.permits.release(2)
    page.press("#send", "Enter")
    expect(page.locator(".assistant[data-status=answering]")).to_be_visible()
    expect(page.locator("#text")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.locator(".assistant small")).to_have_text("stopped")


def test_the_page_chooses_among_several_checkpoints(page, trained, lm, senses, tmp_path):
    tiny.build(lm(), senses[1], save_to=tmp_path / "second")
    with running([trained, tmp_path / "second"]) as server:
        sent = visit(page, server)
        page.select_option("#models", "second")
        expect(page.locator("#record")).to_be_hidden()
        say(page, "red")
        answered(page)
        assert sent[0]["model"] == "second"


@pytest.fixture(scope="module")
def colours(lm, senses, tmp_path_factory):
    """A sense from labels, on the same base as `trained`."""
    rows = [
        {"image": tiny.png(shade), "prompt": "Which colour is <image> this?", "label": name}
        for n in range(30)
        for name, shade in (("red", (255 - n, n, 0)), ("blue", (0, n, 255 - n)))
    ]
    folder = tmp_path_factory.mktemp("run") / "colours"
    return tiny.train(
        {"rows": rows, "model_name_or_path": lm(), "encoder_name_or_path": senses[1]["encoder"], "output_dir": folder}
    )


def test_the_page_says_what_each_model_is_for_and_how_far_to_trust_it(page, trained, colours):
    with running([trained, colours]) as server:
        sent = visit(page, server)
        expect(page.locator("#hint section")).to_have_text(
            [re.compile("trained.*sounds and pictures"), re.compile("colours.*no others: (blue, red|red, blue)")]
        )
        page.click("#hint section:last-child >> text=Use it")
        attach(page, a_png=tiny.png((240, 15, 0)))
        page.click("#send")
        expect(page.locator(".assistant p")).to_have_text("red")
        expect(page.locator(".trust")).to_have_text(re.compile(r"\d+% sure"))
        assert (sent[0]["model"], kinds_in(sent[0])) == ("colours", ["Which colour is ", "image", " this?"])
        page.click("#new")
        page.click("text=Write a sentence about this.")
        attach(page, b_png=tiny.png("green"))
        page.click("#send")
        expect(page.locator(".trust.unfamiliar")).to_be_visible()


def test_switching_models_keeps_the_chat_and_the_draft(page, trained, colours):
    with running([trained, colours]) as server:
        sent = visit(page, server)
        attach(page, a_wav=tiny.wav())
        say(page, "What is this?")
        answered(page)
        page.fill("#text", "half")
        attach(page, b_png=tiny.png())
        page.select_option("#models", "colours")
        expect(page.locator(".assistant small")).to_contain_text("goes on without it")
        page.click("#send")
        answered(page, 2)
        assert (len(sent[1]["messages"]), kinds_in(sent[1])) == (1, ["image", " half"])


def test_a_second_tab_never_overwrites_the_first(page, server):
    visit(page, server)
    say(page, "first")
    answered(page)
    visit(other := page.context.new_page(), server)
    other.click("text=Edit")
    say(other, "second")
    answered(other)
    page.fill("#text", "draft")
    for tab, text, draft in ((page, "first", "draft"), (other, "second", ""), (page, "first", "draft")):
        tab.reload()
        expect(tab.locator(".user p")).to_have_text([text])
        expect(tab.locator("#text")).to_have_value(draft)


def open_earlier(page, text):
    page.select_option("#earlier", page.locator("#earlier option", has_text=text).first.get_attribute("value"))


def test_edit_retry_remove_and_undo_itself_all_have_a_way_back(page, server):
    visit(page, server)
    for count, text in enumerate(("one", "What is this?"), start=1):
        say(page, text)
        answered(page, count)
    page.fill("#text", "draft")
    attach(page, a_png=tiny.png())

    def is_all_there():
        expect(page.locator(".user p")).to_have_text(["one", "What is this?"])
        expect(page.locator(".assistant p").last).to_have_text(answer)
        expect(page.locator("#text")).to_have_value("draft")
        expect(page.locator(".attachment.good")).to_have_count(1)

    answer = page.locator(".assistant p").last.inner_text()
    page.click("[aria-label='Remove a.png']")
    page.click("#undo")
    is_all_there()
    page.route(
        CHAT,
        lambda route: route.fulfill(body='data: {"choices": [{"delta": {"content": "new"}}]}\n\ndata: [DONE]\n\n'),
        times=1,
    )
    page.locator("text=Retry").last.click()
    expect(page.locator(".assistant p").last).to_have_text("new")
    page.click("#undo")
    is_all_there()
    page.locator("text=Edit").first.click()
    say(page, "edited")
    answered(page)
    page.fill("#text", "later")
    page.click("#undo")
    is_all_there()
    page.reload()
    open_earlier(page, "edited")
    expect(page.locator("#text")).to_have_value("later")
    page.select_option("#earlier", "forget")
    expect(page.locator("#earlier")).to_be_hidden()
    page.click("#undo")
    expect(page.locator("#earlier")).to_contain_text("one (2 sent)")
    page.select_option("#earlier", "forget")
    expect(page.locator("#earlier")).to_be_hidden()
    page.reload()
    expect(page.locator("#text")).to_have_value("later")
    expect(page.locator("#earlier")).to_be_hidden()


def test_after_a_restart_the_work_is_there_though_its_file_and_the_model_have_changed(
    launch, trained, colours, tmp_path
):
    (file := tmp_path / "a.png").write_bytes(tiny.png((240, 15, 0)))
    options = launch.options
    with (
        running(trained) as server,
        launch().browser_type.launch_persistent_context(tmp_path / "profile", **options) as browser,
    ):
        visit(page := browser.new_page(), server)
        attach(page, a_wav=tiny.wav())
        say(page, "What is this?")
        answered(page)
        page.set_input_files("#files", file)
        expect(page.locator(".attachment.good")).to_be_visible()
        page.reload()  # Which waits for what is being saved.
        expect(page.locator(".attachment.good")).to_be_visible()
    file.write_bytes(tiny.png("blue", (50, 50)))
    port = int(server.url.rpartition(":")[2])
    with (
        multi_token.serve(colours, block=False, port=port) as server,
        launch().browser_type.launch_persistent_context(tmp_path / "profile", **options) as browser,
    ):
        visit(page := browser.new_page(), server)
        expect(page.locator(".user audio, .attachment.good")).to_have_count(2)
        page.click("#send")
        expect(page.locator(".assistant p").last).to_have_text("red")


def test_send_has_a_way_out_of_a_check_that_never_ends_and_of_a_lost_server(page, server):
    visit(page, server)
    page.route("**/attachments?*", lambda _: None)
    attach(page, a_png=tiny.png("blue"))
    say(page, "What is this?")
    page.click("#stop")
    page.unroute("**/attachments?*")
    page.route("**/v1/models", lambda route: route.abort(), times=1)
    page.click("#send")
    page.click("#reconnect")
    expect(page.locator("#error")).to_be_hidden()
    page.click("#send")
    expect(page.locator(".assistant p")).to_have_text("blue")


def is_listening(page):
    return page.evaluate("tracks.some(track => track.readyState === 'live')")


def test_the_microphone_is_on_only_while_the_page_says_so(page, trained, colours):
    page.add_init_script(WATCH_MICROPHONE)
    with running([trained, colours]) as server:
        visit(page, server)
        record(page, 300)
        page.select_option("#models", "colours")  # Which cannot hear.
        expect(page.locator("#record")).to_have_text("End recording")
        expect(page.locator("#record")).to_be_visible()
        page.click("#new")
        expect(page.locator(".attachment")).to_contain_text("recording")
        assert not is_listening(page)


def test_a_microphone_that_is_granted_too_late_is_turned_off(page, server):
    waiting = "const real = navigator.mediaDevices.getUserMedia; navigator.mediaDevices.getUserMedia = "
    page.add_init_script(
        WATCH_MICROPHONE + waiting + "(wanted) => new Promise((go) => (window.grant = go)).then(() => real(wanted));"
    )
    visit(page, server)
    page.click("#record")
    expect(page.locator("#record")).to_have_text("Cancel recording")
    say(page, "What is this?")
    answered(page)
    page.evaluate("grant()")
    wait_until(lambda: page.evaluate("tracks.length") and not is_listening(page))
    expect(page.locator("#record")).to_have_text("Record")


def test_a_denied_microphone_is_explained_and_send_still_works(launch, server):
    with launch("--use-fake-ui-for-media-stream=deny").new_page() as page:
        visit(page, server)
        page.click("#record")
        expect(page.locator("#error")).to_contain_text("The microphone cannot be used")
        expect(page.locator("#record")).to_have_text("Record")
        say(page, "What is this?")
        answered(page)
