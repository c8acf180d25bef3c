import io
import json
import sys
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from nimble_worker import InvalidJobError, ModelError, SettingsError
from nimble_worker.bench.local import LocalSubject
from nimble_worker.bench.workload import TokenWorkload
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.images import local_images
from nimble_worker.core.job import Job, job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.store.exports import export_build
from nimble_worker.store.resolve import open_layout
from tests.engine import cuda_stand_in
from tests.families.encoders.rig import opened
from tests.lfm2_jobs import picture
from tests.tiny_vits import CHECKPOINTS, FIXTURE, pictures, write_tiny_vit

REFERENCE = json.loads(FIXTURE.read_text())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vits")
    return {name: write_tiny_vit(folder / name, name) for name in CHECKPOINTS}


def job_of(*files, state=""):
    return Job(state, (), logits=True, images=local_images(files))


def layout_of(folder):
    return open_layout(model_settings(model=str(folder)))


def outputs(folder, **settings):
    """A classifier's logits, or a bare encoder's vectors."""
    with opened(folder, **settings) as pipeline:
        if not pipeline.questions:
            return np.array([pipeline.embed(job_of(file)).result() for file in pictures()])
        answers = (pipeline.enqueue(job_of(file)).result().answers for file in pictures())
        return np.array([[*found["label"].logits.values()] for found in answers])


def gap_to_transformers(tiny, name, **settings):
    expected = np.array(REFERENCE[name]["outputs"])
    if "classifier" not in name:
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    return np.abs(outputs(tiny[name], **settings) - expected).max() / expected.std()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_pixels_are_those_of_transformers_processor(tiny, name):
    layout = layout_of(tiny[name])
    squares = (layout.plan(job_of(file)).trees[0].tiles[0].pixels for file in pictures())
    assert [zlib.crc32(square.tobytes()) for square in squares] == REFERENCE[name]["pixels"]


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("w8a8", 0.15)])
def test_the_results_are_those_of_transformers(tiny, name, precision, tolerance):
    assert gap_to_transformers(tiny, name, precision=precision) < tolerance


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_cuda_graph_passes_the_known_answer_test_and_gives_the_results_of_transformers(
    monkeypatch, tiny, name
):
    cuda_stand_in.install(monkeypatch)
    assert 1e-4 < gap_to_transformers(tiny, name) < 0.02


@pytest.mark.parametrize("precision", ["fp32", "w8a8"])
def test_the_bits_are_the_same_on_any_number_of_threads(tiny, precision):
    one, three = (outputs(tiny["dinov2-classifier"], precision=precision, threads=count) for count in (1, 3))
    assert one.tobytes() == three.tobytes()


def test_a_classifier_answers_its_canary_and_tells_labels_of_one_name_apart(tiny):
    with opened(tiny["vit-classifier"]) as pipeline:
        result = pipeline.enqueue(pipeline.canary).result()
    assert list(result.answers["label"].probabilities) == ["crane (0)", "hat", "crane (2)", "shoe"]
    assert (result.usage.input_tokens, result.fingerprint.tokenizer) == (37, "none")


def test_a_very_thin_image_is_read_at_its_centre_without_being_enlarged_whole(tmp_path):
    """Enlarged whole, it would take 800 GB."""
    layout = layout_of(write_tiny_vit(tmp_path, "dinov2", {"size": {"shortest_edge": 2048}}))
    for size in ((1, 65_535), (65_535, 1)):
        file = picture(*size)
        centre = np.asarray(PIL.Image.open(io.BytesIO(file))).reshape(-1, 3)[65_535 // 2].astype(int)
        assert np.abs(layout.plan(job_of(file)).trees[0].tiles[0].pixels - centre).max() <= 1


def test_a_fleet_s_bound_on_an_image_s_side_moves_no_pixel(tiny):
    layout, job = layout_of(tiny["dinov2"]), job_of(picture(333, 200))
    free, bounded = (
        layout.plan(each).trees[0].tiles[0].pixels for each in (job, replace(job, max_image_side=99))
    )
    assert np.array_equal(free, bounded)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (job_of(state="a hat"), "images: is missing; this model reads one image"),
        (job_of(picture(9, 13), picture(1, 1)), r"images\[1\]: is one image too many"),
        (job_of(picture(9, 13), state="a hat"), "state: would be ignored"),
        (job_of(picture(9, 13), state={"title": "a hat"}), "state: would be ignored"),
        (job_of(picture(9, 13)[:60]), r"images\[0\]: is a PNG file that is cut off"),
    ],
)
def test_a_job_that_is_not_one_whole_image_is_refused(tiny, job, message):
    with pytest.raises(InvalidJobError, match=message):
        layout_of(tiny["dinov2"]).plan(job)


def test_a_state_that_is_only_the_image_s_placeholder_is_no_text(tiny):
    asset = {"data_base64": job_of(picture(9, 13)).images[0].to_base64()}
    job = job_from({"state": "<photo>\n", "assets": {"<photo>": asset}, "questions": {"a": {"type": "noul"}}})
    assert layout_of(tiny["dinov2"]).prompts(job)[0][0] == (
        "<an image of 9 x 13 pixels, resized to 28 x 40, of which the central 24 x 24 are read>"
    )


@pytest.mark.parametrize(
    ("name", "processor", "config", "message"),
    [
        ("dinov2", {"image_processor_type": "ConvNextImageProcessor"}, {}, "ConvNextImageProcessor. is not"),
        ("dinov2", {"resample": 1}, {}, "resample"),
        ("dinov2", {"do_resize": False}, {}, "do_resize"),
        ("dinov2", {"do_pad": True}, {}, "do_pad"),
        ("dinov2", {"do_center_crop": False}, {}, "size: every image must come out as the same square"),
        ("dinov2", {"crop_size": {"height": 24, "width": 20}}, {}, "crop_size: every image"),
        ("dinov2", {"crop_size": 32}, {}, "crop_size: is larger than size"),
        ("dinov2", {"size": {"shortest_edge": 28, "longest_edge": 99}}, {}, "size.longest_edge"),
        ("dinov2", {"image_std": [1, 0, 1]}, {}, "image_std"),
        ("dinov2", {}, {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("vit", {"size": 32}, {}, "squares of 32 pixels.*image_size of 24"),
        ("vit", {}, {"num_channels": 1}, "num_channels"),
        ("vit", {}, {"architectures": ["ViTForMaskedImageModeling"]}, "architectures"),
    ],
)
def test_a_setting_that_would_change_the_pixels_or_the_arithmetic_is_refused_by_name(
    tmp_path, name, processor, config, message
):
    with pytest.raises(ModelError, match=message):
        layout_of(write_tiny_vit(tmp_path, name, processor, **config))


def test_a_checkpoint_without_its_processor_s_file_is_refused(tmp_path):
    (write_tiny_vit(tmp_path, "vit") / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match=r"has no preprocessor_config\.json"):
        layout_of(tmp_path)


def test_without_pillow_the_model_says_what_to_install(monkeypatch, tiny):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ModelError, match=r"nimble-worker\[vision\]"):
        layout_of(tiny["vit"])


def test_other_decoders_change_the_fingerprint_but_not_the_part_that_a_calibration_is_tied_to(
    monkeypatch, tiny
):
    before = layout_of(tiny["vit"]).version
    monkeypatch.setattr("nimble_worker.images.decoding.DECODERS_VERSION", "pil 1.0")
    after = layout_of(tiny["vit"]).version
    assert before != after
    assert before.partition("+")[0] == after.partition("+")[0]


def test_a_pulled_folder_has_no_tokenizer_and_gives_the_same_bits(tiny, tmp_path):
    settings = model_settings(model=str(tiny["dinov2"]), precision="fp32")
    export_build(settings, "cpu", tmp_path / "pulled", ignore_progress)
    assert not (tmp_path / "pulled" / "tokenizer.json").exists()
    assert outputs(tmp_path / "pulled").tobytes() == outputs(tiny["dinov2"]).tobytes()


def test_bench_refuses_a_shape_of_token_ids(tiny):
    subject = LocalSubject(model_settings(model=str(tiny["vit"]), threads=1), TokenWorkload(9, 1, 1))
    with subject.built(ignore_progress, random_weights=False) as built, subject.loaded(built) as (prepare, _):
        run = prepare(0)
        with pytest.raises(SettingsError, match="--shape: this model reads images"):
            run()
