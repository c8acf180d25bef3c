import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nimble_worker.chat.conversations import chat_job_from
from nimble_worker.chat.schemas import schema_questions
from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.images import Image, local_images
from nimble_worker.core.job import job_from, parse_job
from nimble_worker.core.question_sets import load_questions

QUESTIONS = {"q": {"type": "noul"}}
SCHEMA = schema_questions({"properties": {"urgent": {"type": "boolean"}}})
JPEG_START = b"\xff\xd8\xff\xe0" + bytes(range(99))
TEXT = base64.b64encode(JPEG_START).decode()
PART = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{TEXT}", "detail": "low"}}
MIB = 2**20


def parsed(**fields):
    return parse_job(json.dumps({"state": "text", "questions": QUESTIONS} | fields))


def said(*content, role="user"):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"role": role, "content": parts}


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.rstrip("="),
        base64.encodebytes(JPEG_START).decode().replace("\n", "\r\n"),
        f"data:image/jpeg;base64,{TEXT}",
        f" DATA:image/png;name=a.png;BASE64,{TEXT}\n",
    ],
)
def test_base64_is_read_as_tools_write_it(text):
    job = parsed(assets={"<b>": {"data_base64": text}}, images=[text])
    assert job.images == (Image(JPEG_START, ("images", 0)), Image(JPEG_START, ("assets", "<b>"), "<b>"))


def test_a_remote_job_cannot_name_a_file_or_a_url(tmp_path, monkeypatch):
    (file := tmp_path / "photo.png").write_bytes(JPEG_START)
    monkeypatch.chdir(tmp_path)
    for name in (str(file), file.name, f"./{file.name}", file.as_uri(), "C:\\a.png", "https://a.example/b"):
        for fields in ({"images": [name]}, {"assets": {"a": {"url": name}}}, {"images": [{"path": name}]}):
            with pytest.raises(InvalidJobError, match="no URL is fetched and no path read") as refusal:
                parsed(**fields)
            assert name not in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"images": TEXT}, "images: must be a list"),
        ({"images": [TEXT + "é"]}, r"images\[0\]: is not valid base64"),
        ({"images": [TEXT + TEXT]}, r"images\[0\]: is not valid base64"),
        ({"images": [""]}, r"images\[0\]: is an empty file"),
        ({"images": [TEXT] * 16, "assets": {"a": {"data_base64": TEXT}}}, "assets.a: .* the limit is 16"),
        ({"image": TEXT}, "did you mean images"),
        ({"assets": [TEXT]}, "assets: must be an object"),
        ({"assets": {"a": TEXT}}, "assets.a: must be an object"),
        ({"assets": {" ": {"data_base64": TEXT}}}, "blank placeholder"),
        ({"assets": {"a": {"type": "audio", "data_base64": TEXT}}}, 'assets.a.type: must be "image"'),
        ({"assets": {"a": {"part": ["asset-0"]}}}, "assets.a.part: names no part"),
        ({"state": "", "images": [], "assets": {}}, "state: is blank"),
        ({"state": 7, "images": [TEXT]}, "state: must be"),
    ],
)
def test_a_bad_image_field_is_named(fields, says):
    with pytest.raises(InvalidJobError, match=says):
        parsed(**fields)


@pytest.mark.parametrize("state", [None, "", " \n"])
def test_an_image_needs_no_text(state):
    assert parsed(state=state, images=[TEXT]).state == ""


@given(st.lists(st.binary(min_size=1), max_size=2), st.lists(st.binary(min_size=1), max_size=2))
def test_any_bytes_survive_the_way_to_a_fleet(listed, named):
    assets = [Image(data, ("assets", f"<{n}>"), f"<{n}>") for n, data in enumerate(named)]
    job = job_from({"state": "text", "questions": QUESTIONS}, [*local_images([b"\xff", *listed]), *assets])
    assert parse_job(json.dumps(job.to_document())) == job


def test_the_limits_on_bytes_are_exact_and_images_leave_the_text_its_own():
    largest = [bytes(16 * MIB), bytes(8 * MIB)]
    document = job_from({"state": "a" * (8 * MIB - 200), "questions": QUESTIONS}, local_images(largest))
    assert parse_job(json.dumps(document.to_document())) == document

    with pytest.raises(InvalidJobError, match=r"images\[0\]: is larger than the limit of 16777216 bytes"):
        local_images([bytes(16 * MIB + 1)])
    with pytest.raises(InvalidJobError, match=r"images\[2\]: .* 25165825 bytes; the limit is 25165824"):
        local_images([*largest, b"1"])
    with pytest.raises(InvalidJobError, match="not counting images; the limit is 8388608"):
        parsed(state="a" * 8 * MIB, images=[TEXT])


@pytest.mark.parametrize("images", [[], [TEXT]])
@pytest.mark.parametrize("form", [str, str.encode])
def test_a_text_that_takes_the_images_room_is_refused_before_it_is_parsed(images, form):
    unfinished = json.dumps({"images": images, "state": '"images": "' + "a" * 9 * MIB})[:-2]
    with pytest.raises(InvalidJobError, match="not counting images; the limit is 8388608"):
        parse_job(form(unfinished))


def test_a_large_image_is_not_counted_as_text_however_its_json_is_written():
    data = b"\xff\xd8\xff" * 3 * MIB
    text = f'data:image/jpeg;name="a[1]";base64,{base64.encodebytes(data).decode()}'
    for images in {"images": [TEXT, text]}, {"assets": {"<a>": {"data_base64": text, "type": "image"}}}:
        written = json.dumps({"state": "<a>", **images}, indent=1)
        assert parse_job(written).images[-1].data == data


def test_local_images_are_paths_or_bytes_and_one_needs_no_list(tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(JPEG_START)
    given = [file, str(file), JPEG_START, bytearray(JPEG_START)]
    assert [image.data for image in local_images(given)] == [JPEG_START] * 4
    assert {local_images(one) for one in given} == {(Image(JPEG_START, ("images", 0)),)}


@pytest.mark.parametrize(
    ("file", "says"),
    [
        ("no-such.png", "cannot read 'no-such.png': No such file"),
        (".", "cannot read"),
        ("a\0b", "not a valid path"),
        ("", "empty path"),
        ("https://a.example/b.png", "never fetched"),
        (object(), "not of type object"),
    ],
)
def test_a_local_image_that_cannot_be_read_is_named(file, says):
    with pytest.raises(InvalidJobError, match=rf"images\[1\]: .*{says}"):
        local_images([JPEG_START, file])


def test_a_messages_images_join_its_text_or_its_job():
    own = json.dumps({"questions": QUESTIONS, "images": ["AAAA"]})
    job = chat_job_from([said(own, PART)]).job
    assert [image.data for image in job.images] == [JPEG_START, bytes(3)]

    for message in (said("Lovely.", PART), said("Lovely.") | {"images": [TEXT]}):
        job = chat_job_from([said("Hi", role="system"), message], questions=load_questions("sentiment")).job
        assert (job.state, [image.data for image in job.images]) == ("Lovely.", [JPEG_START])


def test_with_a_schema_each_image_keeps_its_turn():
    job = chat_job_from([said("Before", PART), said("And?", role="assistant"), said(PART)], schema=SCHEMA).job
    first, second = job.images
    assert job.state == f"user: {first.placeholder}Before\nassistant: And?\nuser: {second.placeholder}"
    assert first.placeholder != second.placeholder
    assert second.location == ("messages", 2, "content", 0)
