"""The docs' examples run, and their tables name what exists."""

import json
import re
from pathlib import Path

import pytest

from nimble_worker.core.job import job_from
from nimble_worker.core.settings import GPU_TUNINGS, Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_example_job_is_valid():
    (job,) = blocks("docs/jobs.md", "json")
    assert [question.kind for question in job_from(json.loads(job)).questions] == ["noul", "choice", "score"]


@pytest.mark.parametrize("name", ["README.md", "docs/jobs.md"])
def test_the_python_example_runs(real_model, capsys, name):
    real_model()  # skips if it cannot be downloaded
    (example,) = blocks(name, "python")
    exec(example, {})
    assert capsys.readouterr().out.startswith("billing 0.")


def test_every_setting_and_gpu_switch_is_documented():
    assert [key for key in Settings.model_fields if f"`{key}`" not in page("docs/settings.md")] == []
    assert [name for name in GPU_TUNINGS if f"`{name}`" not in page("docs/gpu.md")] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_between_pages_lead_somewhere(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        target = path.parent / name if name else path
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
