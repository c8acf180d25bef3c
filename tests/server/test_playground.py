import io
import os
import shutil
import subprocess
import sys

import PIL.Image
import pytest
from playwright.sync_api import expect, sync_playwright

from nimble_worker.core.job import Option, Question
from nimble_worker.core.question_sets import BUILT_IN, load_questions

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
AWKWARD = 'It\'s "$HOME" `id` \\n \\ é 😀 !!\nsecond line'


@pytest.fixture(scope="module")
def browser():
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH; install it, or set CHROMIUM")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:

        def opened(api):
            page = context.new_page()
            page.on("pageerror", faults.append)
            page.on("request", lambda request: request.url.startswith(api.url) or faults.append(request.url))
            page.goto(api.url)
            page.wait_for_selector(".question", state="attached")
            return page

        yield opened
    assert faults == []


def test_a_preset_is_asked_as_it_is_built_in(visit, api, scorer):
    page = visit(api)
    for name in BUILT_IN:
        page.select_option("#preset", name)
        page.click("#classify")
        expect(page.locator(".answer h3")).to_have_text([question.id for question in load_questions(name)])
        assert scorer.jobs[-1].questions == load_questions(name)
    expect(page.locator("#facts")).to_contain_text(scorer.fingerprint.id)
    expect(page.locator("#facts")).to_contain_text(" ms")
    expect(page.locator("#readiness")).to_have_text("Ready")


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

    assert "s3cret" not in code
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
    expect(page.get_by_role("alert")).to_contain_text("for 80%, write 0.8")

    page.fill("#threshold", "0,8")
    page.locator("[name=threshold]").first.fill("0.4")
    page.click("#classify")
    expect(page.locator(".answer:has(.review) h3")).to_have_text(["threat", "spam"])
    expect(page.locator(".answer .hint")).to_have_text(["confidence 0.46"] * 3)  # tanh(1/2)


def test_a_refusal_or_a_repeated_id_replaces_the_answers(visit, api):
    page = visit(api)
    page.click("#classify")
    page.wait_for_selector(".answer")
    page.fill("#text", " ")
    page.click("#classify")
    expect(page.get_by_role("alert")).to_have_text("state: is blank")
    expect(page.locator(".answer")).to_have_count(0)

    page.click("#add")
    page.keyboard.type(page.locator("[name=id]").first.input_value() + "\n")
    expect(page.get_by_role("alert")).to_contain_text("Two questions are named")


def test_it_follows_the_colour_scheme_and_fits_a_phone(visit, api):
    page = visit(api)
    page.set_viewport_size({"width": 360, "height": 700})
    page.click("#classify")
    page.wait_for_selector(".answer")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    def red(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"))

    assert red("dark") < 50 < 200 < red("light")


def test_it_opens_with_a_models_own_questions_and_folds_a_long_answer(visit, serve, scorer):
    labels = [*(f"label {number}" for number in range(299)), MARKUP]
    scorer.questions = (Question("label", "choice", None, tuple(Option(key, None) for key in labels)),)
    page = visit(serve())
    expect(page.locator("#own summary")).to_have_text(["label: a choice (300)"])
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
