import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys

import PIL.Image
import pytest
from playwright.sync_api import expect, sync_playwright

from nimble_worker import Classifier
from nimble_worker.core.errors import (
    FingerprintMismatchError,
    InvalidJobError,
    OverloadedError,
    PromptTooLongError,
)
from nimble_worker.core.job import Option, Question
from nimble_worker.core.own_questions import with_own_questions
from nimble_worker.core.question_sets import BUILT_IN, load_questions
from tests import support
from tests.server.rig import PATIENCE, Running, eventually

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
AWKWARD = 'It\'s "$HOME" `id` \\n \\ é 😀 !!\nsecond line'


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, as opening it takes longer than most of them."""
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH; install it, or set CHROMIUM")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic", "--disable-gpu"])
        context = browser.new_context(
            permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce"
        )
        context.set_default_timeout(1000 * PATIENCE)
        yield context.new_page()


@pytest.fixture
def visit(tab):
    faults, urls = [], []

    def note_error(error):
        faults.append(error)

    def note_request(request):
        if not request.url.startswith(tuple(urls)):
            faults.append(request.url)

    def opened(api):
        urls.append(api.url)
        tab.set_viewport_size({"width": 1000, "height": 700})
        tab.goto(f"{api.url}/playground/icon.svg")
        tab.evaluate("localStorage.clear(), sessionStorage.clear()")
        tab.goto(api.url)
        expect(tab.locator("#readiness")).to_have_text("Ready")
        return tab

    tab.on("pageerror", note_error)
    tab.on("request", note_request)
    yield opened
    tab.goto("about:blank")
    tab.remove_listener("pageerror", note_error)
    tab.remove_listener("request", note_request)
    assert faults == []


@pytest.fixture(scope="module")
def tasks_api(catalogue):
    running = Running(lambda: Classifier(catalogue, threads=1)._pipelines)
    yield running.when_ready()
    running.stop()


def answered(page):
    page.click("#classify")
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")
    expect(page.get_by_role("alert")).to_have_count(0)


def expect_mistake(field, words):
    expect(field).to_have_attribute("aria-invalid", "true")
    expect(field).to_have_accessible_description(re.compile(re.escape(words)))


def downloaded(page, button):
    with page.expect_download() as download:
        page.click(button)
    return download.value.path()


def give(page, picker, name, data):
    page.set_input_files(picker, {"name": name, "mimeType": "text/plain", "buffer": data})


def add_choice(page, name, options):
    page.click("#add")
    card = page.locator(".question").last
    card.get_by_label("Name").fill(name)
    card.get_by_label("Type").select_option("choice")
    card.get_by_label("Question", exact=True).fill("Which?")
    card.get_by_label("Options").fill(options)
    return card


def test_a_preset_is_asked_as_it_is_built_in(visit, api, scorer):
    page = visit(api)
    for name in BUILT_IN:
        page.select_option("#preset", name)
        page.click("#classify")
        expect(page.locator(".answer h3")).to_have_text([question.id for question in load_questions(name)])
        assert scorer.jobs[-1].questions == load_questions(name)
    expect(page.locator("#facts")).to_contain_text(scorer.fingerprint.id)
    expect(page.locator("#facts")).to_contain_text(" ms")


def test_the_keyboard_is_enough_and_markup_stays_text(visit, api, scorer):
    page = visit(api)

    def tab_to(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab never reaches {selector}")

    def replace_text(text):
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(text)

    tab_to("#text")
    replace_text(MARKUP)
    while page.locator(".question").count():
        tab_to("[name=remove]")
        page.keyboard.press("Enter")
    page.keyboard.press("Enter")  # focus has moved on to "Add a question"
    replace_text(MARKUP)
    tab_to("[name=type]")
    page.keyboard.press("c")
    tab_to("[name=instructions]")
    replace_text("Which?")
    tab_to("[name=criteria]")
    replace_text(f"plain: ordinary\n{MARKUP}")
    page.keyboard.press("Control+Enter")

    expect(page.locator(".answer h3")).to_have_text([MARKUP])
    expect(page.locator(".option")).to_have_text(["plain26.9%", f"{MARKUP}73.1%"])  # 1 / (1 + 1/e)
    bar, track = (
        page.locator(f".best {part}").evaluate("it => it.offsetWidth") for part in (".bar", ".track")
    )
    assert bar / track == pytest.approx(0.731, abs=0.01)
    assert page.locator("main img, main b").count() == 0
    assert scorer.jobs[0].state == MARKUP


@pytest.mark.parametrize(("language", "runner"), [("curl", "sh"), ("Python", sys.executable)])
@pytest.mark.parametrize("files", [[], ["it's; a, $HOME é.png", "-"]])
def test_the_copied_code_sends_the_same_job_and_holds_no_key(
    visit, serve, scorer, tmp_path, language, runner, files
):
    if language == "curl" and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    page = visit(serve(api_key="s3cret"))
    page.fill("#text", AWKWARD)
    if files:
        for name, colour in zip(files, ("red", "blue"), strict=True):
            (tmp_path / name).write_bytes(png(colour))
        page.set_input_files("#picker", [tmp_path / name for name in files])
        page.fill("#threshold", "0.8")
        page.locator("[name=threshold]").first.fill("0")
    page.click("#classify")
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    page.keyboard.type("s3cret\n")
    page.wait_for_selector(".answer")
    page.get_by_label(language, exact=True).check()
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")

    assert "s3cret" not in code + page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    subprocess.run(
        [runner, "-c", code], env=os.environ | {"TYPESAFE_API_KEY": "s3cret"}, cwd=tmp_path, check=True
    )
    from_page, from_code = scorer.jobs
    assert (from_code.state, from_code.questions) == (AWKWARD, from_page.questions)
    assert [image.data for image in from_code.images] == [(tmp_path / name).read_bytes() for name in files]


def png(colour):
    PIL.Image.new("RGB", (40, 20), colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_images_are_picked_dropped_pasted_previewed_and_removed(visit, api, scorer):
    page, refused = visit(api), []
    page.on("console", lambda message: "Content Security Policy" in message.text and refused.append(message))
    with page.expect_file_chooser() as chooser:
        page.click("#pick")
    picked = {MARKUP: png("red"), "notes.txt": b"no picture"}
    chooser.value.set_files(
        [{"name": n, "mimeType": "image/png", "buffer": data} for n, data in picked.items()]
    )
    for kind, colour in (("drop", "lime"), ("paste", "blue")):
        page.evaluate(
            """([kind, bytes]) => {
              const data = new DataTransfer();
              data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
              const options = { bubbles: true, dataTransfer: data, clipboardData: data };
              const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
              document.querySelector("#text").dispatchEvent(event);
            }""",
            [kind, list(png(colour))],
        )
    expect(page.locator("#images span")).to_have_text([*picked, "drop.png", "paste.png"])
    expect(page.locator("#images em")).to_have_text("No preview")
    expect(page.locator("#images canvas[width='192'][height='96']")).to_have_count(3)
    shown = page.locator("#images canvas").evaluate_all(
        "all => all.map(canvas => [...canvas.getContext('2d').getImageData(96, 48, 1, 1).data.slice(0, 3)])"
    )
    assert shown == [[255, 0, 0], [0, 255, 0], [0, 0, 255]]

    page.get_by_label("Remove notes.txt").click()
    page.fill("#text", "")
    page.click("#classify")
    page.wait_for_selector(".answer")
    assert [image.data for image in scorer.jobs[0].images] == [png("red"), png("lime"), png("blue")]
    assert (refused, page.locator("main img, main b").count()) == ([], 0)


def test_thresholds_are_edited_and_mark_answers(visit, api):
    page = visit(api)
    page.select_option("#preset", "moderation")
    page.fill("#threshold", "80")
    page.click("#classify")
    expect(page.get_by_role("alert")).to_have_text("Give a number from 0 to 1: for 80%, write 0.8.")

    page.fill("#threshold", "0,8")
    page.locator("[name=threshold]").first.fill("0.4")
    page.click("#classify")
    expect(page.locator(".answer:has(.review) h3")).to_have_text(["threat", "spam"])
    expect(page.locator(".answer .hint")).to_have_text(["confidence 0.46"] * 3)  # tanh(1/2)


def test_each_mistake_is_marked_at_its_field_and_nothing_is_sent(visit, api, scorer):
    page = visit(api)
    page.fill("#text", " ")
    card = add_choice(page, "team", "a\nb\na")
    wording = card.get_by_label("Question", exact=True)
    wording.fill("")
    page.locator("[name=criteria]").nth(1).fill("maybe: who knows")
    page.click("#classify")
    expect_mistake(page.locator("#text"), "Write or paste a text")
    expect(page.locator("#text")).to_be_focused()
    expect_mistake(card.get_by_label("Name"), "Another question is named “team”")
    expect_mistake(wording, "Write the question")
    expect_mistake(card.get_by_label("Options"), "Two options are named “a”")
    expect_mistake(page.locator("[name=criteria]").nth(1), "Start each line with “yes: ”")
    wording.fill("Which?")
    expect(page.get_by_role("alert")).to_have_count(4)
    assert scorer.jobs == []


def test_the_servers_refusal_is_shown_at_its_field_by_its_label(visit, api, scorer):
    page = visit(api)
    card = add_choice(page, "a.b", ",".join(map(str, range(256))))
    page.click("#classify")
    expect_mistake(card.get_by_label("Options"), "“Options” has 256 options; a choice takes 1 to 255.")

    card.get_by_label("Options").fill("a, b")
    scorer.error = InvalidJobError(("questions", "a.b", "criteria"), "options 1 and 2 are alike")
    page.click("#classify")
    expect_mistake(card.get_by_label("Options"), "The options 1 and 2 are alike.")

    card.get_by_label("Remove").click()
    scorer.error = PromptTooLongError(("state",), "the limit is 9, so shorten the state")
    page.click("#classify")
    expect_mistake(page.locator("#text"), "the limit is 9, so shorten the text.")

    give(page, "#picker", "state.png", png("red"))
    scorer.error = InvalidJobError(("images", 0), "is too wide")
    page.click("#classify")
    expect_mistake(page.locator("#text"), "“state.png” is too wide.")


def test_a_prompt_that_is_too_long_is_marked_where_it_is_longest(visit, api, scorer):
    page = visit(api)
    card = add_choice(page, "kind", "a, b")
    wording, options = card.get_by_label("Question", exact=True), card.get_by_label("Options")
    for times, (field, location) in enumerate(
        [
            (wording, ("questions", "kind")),
            (options, ("questions", "kind")),
            (wording, ("questions",)),
            (page.locator("#text"), ("questions",)),
        ],
        start=1,
    ):
        scorer.error = PromptTooLongError(location, "the limit is 9")
        field.fill("a\n" + "long " * 100 * times)
        page.click("#classify")
        expect_mistake(field, "Too long for this model: the limit is 9.")
        expect(page.get_by_role("alert")).to_have_count(1)


def test_options_keep_the_order_typed_and_a_lone_line_is_a_list(visit, api, scorer):
    page = visit(api)
    page.select_option("#preset", "sentiment")
    add_choice(page, "9", "refund\n10: ten, or so\n2")
    expect(add_choice(page, "1", "c, b,a").locator(".count")).to_have_text("3 options")
    answered(page)
    expect(page.locator(".answer h3")).to_have_text(["sentiment", "9", "1"])
    expect(page.locator(".answer").nth(1).locator(".label")).to_have_text(["refund", "10", "2"])
    page.get_by_label("Python", exact=True).check()
    exec(page.locator("#snippet").text_content(), {})
    for job in scorer.jobs:
        assert [
            (question.id, [option.key for option in question.options]) for question in job.questions[1:]
        ] == [
            ("9", ["refund", "10", "2"]),
            ("1", ["c", "b", "a"]),
        ]
    assert len(scorer.jobs) == 2


def test_a_set_is_loaded_kept_through_a_reload_and_downloaded_unchanged(visit, api, scorer, tmp_path):
    questions = {
        "7": {
            "type": "choice",
            "instructions": {"ask": "Which?"},
            "criteria": {"10": "a\nb", "2": None, "x: y": None},
        },
        "3": {"type": "noul", "threshold": 0.25, "criteria": {"true": "it is"}},
        "__proto__": {
            "type": "score",
            "instructions": 'Say "when":',
            "criteria": ["low, or so", {"2": 1, "1": 2}],
        },
    }
    (file := tmp_path / "set.json").write_text(
        json.dumps({"threshold": 0.5, "questions": questions}), "utf-16"
    )
    page = visit(api)
    give(page, "#set-picker", "bad.json", b'{"q": {"type": "choice", "options": ["a", "b"]}}')
    expect_mistake(page.locator("#load"), "did you mean criteria?")
    page.set_input_files("#set-picker", file)
    expect(page.locator(".question")).to_have_count(3)
    page.fill("#text", AWKWARD)
    page.reload()
    expect(page.locator("#text")).to_have_value(AWKWARD)
    answered(page)
    assert repr(scorer.jobs[0].questions) == repr(load_questions(file))
    assert repr(load_questions(downloaded(page, "#save"))) == repr(load_questions(file))

    options = page.get_by_label("Options")
    options.fill(options.input_value() + "\n1")
    assert [option.key for option in load_questions(downloaded(page, "#save"))[0].options] == [
        "10",
        "2",
        "x: y",
        "1",
    ]
    page.evaluate("sessionStorage.clear()")  # as in a new tab
    page.reload()
    expect(page.locator(".question")).to_have_count(3)
    expect(page.locator("#text")).to_have_value("")


def test_work_that_presets_replaced_can_be_had_back(visit, api):
    page = visit(api)
    page.select_option("#preset", "sentiment")
    expect(page.locator("#undo")).to_be_hidden()
    add_choice(page, "mine", "unfinished")
    expect(page.locator("#preset")).to_have_value("")
    for name in ("triage", "moderation"):
        page.select_option("#preset", name)
    expect(page.locator(".question")).to_have_count(3)
    page.reload()
    page.click("#undo")
    expect(page.locator(".question")).to_have_count(2)
    expect(page.get_by_label("Options").last).to_have_value("unfinished")


def test_a_slow_job_shows_work_can_be_stopped_and_is_stale_if_edited_meanwhile(visit, api, scorer):
    page = visit(api)
    page.fill("#text", "hold on")
    page.click("#classify")
    expect(page.locator("#working")).to_be_visible()
    eventually(lambda: scorer.held)
    page.click("#stop")
    expect(page.locator("#working")).to_be_hidden()
    eventually(scorer.held[0][0].cancelled)

    page.click("#classify")
    eventually(lambda: len(scorer.held) == 2)
    page.fill("#text", "something else")
    scorer.release()
    expect(page.locator("#stale")).to_be_visible()
    page.fill("#text", "hold on")
    expect(page.locator("#stale")).to_be_hidden()
    page.get_by_label("Question", exact=True).first.fill("Other words?")
    expect(page.locator("#stale")).to_be_visible()


@pytest.mark.parametrize("has_own", [False, True])
def test_the_copied_python_waits_as_long_as_the_server_may_take(visit, serve, scorer, has_own):
    scorer.questions = load_questions("sentiment") if has_own else ()
    page = visit(serve(job_deadline_seconds=900))
    page.fill("#text", "hello")
    page.get_by_label("Python", exact=True).check()
    exec(page.locator("#snippet").text_content(), names := {})
    response = getattr(names["response"], "raw_http_response", names["response"])
    assert response.request.extensions["timeout"]["read"] > 900


def test_it_follows_the_colour_scheme_and_fits_a_phone(visit, api):
    page = visit(api)
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.locator("[name=id]").first.bounding_box()["width"] > 150
    answered(page)
    expect(page.locator(".answer").first).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    share = page.locator(".share").first
    height = share.bounding_box()["height"]
    assert share.evaluate("it => (it.textContent = '100.0%', it.scrollWidth <= it.clientWidth)")
    assert share.bounding_box()["height"] == height

    give(page, "#file-picker", "a_long_name" * 9 + ".csv", b"text\n" + b"word" * 99)
    answered(page)
    expect(page.locator("#download")).to_be_in_viewport()
    assert page.locator(".scroller").evaluate("it => it.scrollWidth <= it.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    def red(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))

    assert red("dark") < 50 < 200 < red("light")


def test_it_opens_with_a_models_own_questions_and_folds_a_long_answer(visit, serve, scorer):
    labels = [*(f"label {number}" for number in range(299)), MARKUP]
    scorer.questions = (Question("label", "choice", None, tuple(Option(key, None) for key in labels)),)
    enqueue = scorer.enqueue
    scorer.enqueue = lambda job: enqueue(
        job if job is scorer.canary else with_own_questions(job, scorer.questions)
    )
    page = visit(serve())
    expect(page.locator("#own summary")).to_have_text(["300 options"])
    expect(page.locator("#add")).to_be_hidden()
    page.fill("#text", AWKWARD)
    page.click("#classify")
    expect(page.locator(".option .label")).to_have_text(labels[:-9:-1])
    page.get_by_text("and 292 more").click()
    expect(page.locator(".option")).to_have_count(300)
    assert page.locator("main img, main b").count() == 0

    page.get_by_label("Python", exact=True).check()
    exec(page.locator("#snippet").text_content(), {})
    assert [(job.state, job.questions) for job in scorer.jobs] == [(AWKWARD, scorer.questions)] * 2


def test_a_task_is_chosen_and_shows_its_own_questions_and_what_is_unfamiliar(visit, tasks_api, catalogue):
    page = visit(tasks_api)
    expect(page.locator("#task option")).to_have_text(["mood", "refunds", "routing"])
    expect(page.locator("#own")).to_contain_text("Is the writer angry?")
    page.select_option("#task", "routing")
    expect(page.locator("#own h3")).to_have_text(["team", "refund"])
    expect(page.locator("#job :is(input, textarea, select):visible")).to_have_count(
        3
    )  # task, text, threshold
    with Classifier(catalogue, threads=1) as classifier:
        strange = "\u2603" * 40
        expected = classifier.classify(strange, task="routing").answers["team"]
    assert expected.unfamiliar
    page.fill("#text", strange)
    answered(page)
    team = page.locator(".answer").first
    expect(team.locator("strong")).to_have_text(expected.choice)
    expect(team.locator(".badge")).to_have_text(["review"])
    expect(page.locator("#answers .notice")).to_contain_text(["Unfamiliar", "Text: 100% of the characters"])
    page.get_by_label("Python", exact=True).check()
    exec(page.locator("#snippet").text_content(), names := {})
    assert names["response"].json()["model"] == "routing"

    page.select_option("#task", "refunds")
    expect(page.locator("#stale")).to_be_visible()
    page.reload()
    expect(page.locator("#task")).to_have_value("refunds")


def test_a_dropped_csv_is_answered_and_downloaded_as_batch_would(visit, tasks_api, catalogue, tmp_path):
    lines = [
        "id;Text",
        '1;"Où est; mon\ncolis ?"',
        ";",
        "3;",
        "4;=1+1",
        f"5;{MARKUP}",
        "6;too;many",
        "7;" + "\u2603" * 40,
    ]
    (file := tmp_path / "export.csv").write_text("\n".join(lines), "utf-16", newline="\r\n")
    page = visit(tasks_api)
    page.select_option("#task", "routing")
    page.evaluate(
        """bytes => {
          const dataTransfer = new DataTransfer();
          dataTransfer.items.add(new File([new Uint8Array(bytes)], "export.csv"));
          document.body.dispatchEvent(new DragEvent("drop", { bubbles: true, dataTransfer }));
        }""",
        list(file.read_bytes()),
    )
    answered(page)
    expect(page.locator(".counts")).to_have_text(
        re.compile("^4 of 6 rows answered · 2 with an error.*1 row skipped as blank")
    )
    expect(page.locator("th")).to_have_text(["Row", "Text", "team", "refund"])
    expect(page.locator("td:first-child")).to_have_text(["2", "5", "6", "7", "8", "9"])
    expect(page.locator("tr").last).to_contain_text("unfamiliar")
    expect(page.locator("td.mistake")).to_contain_text(["The text is blank", "Has 3 cells"])
    assert page.locator("main img, main b").count() == 0

    saved = downloaded(page, "#download").read_bytes()
    flags = f"--model {catalogue} --task routing --threads 1 -o {tmp_path / 'batch.csv'}"
    assert support.run_command("batch", file, *flags.split()).returncode == 3
    assert saved == (tmp_path / "batch.csv").read_bytes()
    assert b"4,'=1+1," in saved


def test_a_csv_says_what_it_needs_and_a_stopped_run_accounts_for_every_row(visit, api, scorer):
    page = visit(api)
    page.select_option("#preset", "sentiment")
    give(page, "#file-picker", "t.csv", b'id,body\n1,"fine\n' + b"2,hold\n" * 6)
    expect_mistake(page.locator("#no-quotes"), "set “Quotes are plain text”")
    page.check("#no-quotes")
    page.click("#classify")
    expect_mistake(page.locator("#column"), "Choose the column")
    page.select_option("#column", "body")
    page.click("#classify")
    expect(page.locator(".counts")).to_have_text("1 of 7 rows answered")
    page.keyboard.press("Escape")
    expect(page.locator(".counts")).to_have_text("1 of 7 rows answered · 6 with an error")
    with downloaded(page, "#download").open(encoding="utf-8-sig") as file:
        first, *rest = csv.DictReader(file)
    assert (first["body"], first["sentiment_answer"], first["error"]) == ('"fine', "positive", "")
    assert [row["error"] for row in rest] == [
        f"row {n}: was not answered, as the run was stopped" for n in range(3, 9)
    ]


def test_a_title_and_a_footer_are_accounted_for_and_a_footer_can_be_kept(visit, api):
    page = visit(api)
    give(page, "#file-picker", "t.csv", b"May\ntext,id,team\nlate,1,a\nlost,2,b\n\nPrinted on Monday\n")
    answered(page)
    skipped = "1 row skipped as blank and 1 row skipped above the header"
    expect(page.locator(".counts")).to_have_text(f"2 of 3 rows answered · 1 with an error · {skipped}")
    expect(page.locator("td.mistake")).to_contain_text("set “Keep short rows”")
    page.click("#reading summary")
    page.get_by_label("Keep short rows").check()
    expect(page.locator("#stale")).to_be_visible()
    answered(page)
    expect(page.locator(".counts")).to_have_text(f"3 of 3 rows answered · {skipped}")


def test_a_doubt_about_a_csv_is_shown_until_it_is_settled(visit, api):
    page = visit(api)
    give(page, "#file-picker", "t.csv", b'text\n"Roomy\nQuiet\nA gap of 2"\nCheap\n')
    expect(page.locator("#doubts")).to_have_text(
        re.compile("^The file, line 2 .*set “Quotes are plain text”")
    )
    page.click("#reading summary")
    page.get_by_label("Quotes are plain text").check()
    expect(page.locator("#file-facts")).to_contain_text("4 rows")
    expect(page.locator("#doubts")).to_be_empty()


def test_a_rows_refusal_harms_no_other_row_and_a_full_queue_is_waited_for(visit, api, scorer):
    too_long = PromptTooLongError(("questions", "team"), "the limit is 9, so shorten the state")
    errors = iter([None, OverloadedError("full"), None])
    enqueue = scorer.enqueue

    def failing(job):
        scorer.error = too_long if job.state == "odd" else next(errors)
        return enqueue(job)

    page = visit(api)
    scorer.enqueue = failing
    give(page, "#file-picker", "t.csv", b"text\nodd\none\ntwo\n")
    answered(page)
    expect(page.locator(".counts")).to_have_text("2 of 3 rows answered · 1 with an error")
    expect(page.locator("td.mistake")).to_have_text(
        "Too long for this model: the limit is 9, so shorten the text."
    )
    assert [job.state for job in scorer.jobs] == ["odd", "one", "two", "two"]


@pytest.mark.parametrize("with_file", [False, True])
def test_tasks_that_a_lone_model_replaced_are_offered_no_longer(visit, api, scorer, with_file):
    page = visit(api)
    former = {"models": [{"name": "mood"}, {"name": "routing"}]}
    page.route("**/v1/models", lambda route: route.fulfill(json=former))
    page.reload()
    expect(page.locator("#task option")).to_have_text(["mood", "routing"])
    page.unroute("**/v1/models")
    if with_file:
        scorer.error = FingerprintMismatchError.between("0" * 16, "1" * 16)
        give(page, "#file-picker", "t.csv", b"text\none\ntwo\n")
    page.click("#classify")
    expect(page.locator("#task")).to_be_hidden()
    if with_file:
        expect(page.get_by_role("alert")).to_contain_text("the next rows would have come from another model")
    else:
        expect(page.locator("#stale")).to_be_visible()
