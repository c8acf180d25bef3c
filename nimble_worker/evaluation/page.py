"""An evaluation as one HTML page, with no script and nothing to fetch."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from nimble_worker.batch.rows import as_text
from nimble_worker.evaluation import charts, wording
from nimble_worker.evaluation.evaluation import Evaluation

# How an earlier report is known, so that it may be replaced.
MARK = b'<meta name="generator" content="nimble-worker eval">'


def render_page(evaluation: Evaluation) -> str:
    environment = Environment(
        loader=PackageLoader("nimble_worker.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": wording.percent, "span": wording.span, "content": as_text}
    template = environment.get_template("report.html")
    return template.render(evaluation=evaluation, wording=wording, charts=charts)
