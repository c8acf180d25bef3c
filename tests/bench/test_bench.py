import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from nimble_worker.bench.statistics import Demand, Latency, LoadPoint, size_fleet
from nimble_worker.bench.workload import TokenWorkload
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.settings import model_settings
from nimble_worker.engine import floor
from nimble_worker.store.resolve import open_model
from tests.support import run_command

BRIEFLY = ("bench", "--seconds", "0.01", "--jobs", "3")


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            served.seen.append((self.path, self.headers["Authorization"], job["state"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(served.reply(job)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.seen, served.url = [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def point(rate, p95, failed=0):
    return LoadPoint(rate, Latency(100, 1, p95, p95), failed)


def test_percentiles_are_by_nearest_rank():
    assert Latency.of([n / 1000 for n in range(200, 0, -1)]) == Latency(200, 100, 190, 198)


@pytest.mark.parametrize(
    ("curve", "machines"),
    [
        ([point(2, 50), point(4, 100), point(8, 101)], 8),
        ([point(2, 50), point(4, 500), point(8, 90)], 15),
        ([point(2, 50), point(4, 50, failed=1)], 15),
        ([point(2, 500)], None),
    ],
)
def test_a_fleet_is_sized_for_the_peak_from_the_loads_that_met_the_target(curve, machines):
    # 864,000 a day is 10 a second, and 30 at the peak.
    assert size_fleet(curve, Demand(864_000, p95_ms=100, peak_factor=3)).machines == machines


def test_token_jobs_have_their_shape_and_share_only_the_opening():
    first, second = (TokenWorkload.parse("592+5x24").plan(n, (1,) * 80).trees[0] for n in range(2))
    assert (len(first.prefix), first.cached_tokens, list(map(len, first.branches))) == (592, 80, [24] * 5)
    assert first.prefix[:80] == second.prefix[:80]
    assert first.prefix[80:90] != second.prefix[80:90]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "w8a8"])
def test_the_floor_multiplies_every_layer_s_matrices_and_nothing_else(tiny_llama, precision):
    built = open_model(model_settings(model=tiny_llama, precision=precision), "cpu", ignore_progress)
    model = onnx.load(built.spec.path, load_external_data=False)
    floor._keep_products(model)
    products = 5 if precision == "w8a8" else 7  # it has one for the query, key and value
    kinds = [node.op_type for node in model.graph.node]
    assert (
        kinds.count({"int8": "MatMulNBits", "w8a8": "MatMulIntegerToFloat"}.get(precision, "Gemm"))
        == 2 * products
    )
    assert set(kinds) <= {
        "Gemm",
        "MatMulNBits",
        "MatMulIntegerToFloat",
        "Cast",
        "Shape",
        "Reshape",
        "Constant",
        "Mul",
        "Add",
        "Gather",
    }


@pytest.mark.parametrize("precision", ["fp32", "w8a8"])
def test_a_model_s_report_has_every_figure(tiny_t5, precision):
    sizing = ("--jobs-per-day", "1000", "--p95-ms", "1e8", "--precision", precision)
    report = json.loads(run_command(*BRIEFLY, "--model", tiny_t5, *sizing, "--json").stdout)
    assert [key for key, value in report.items() if value is None] == ["gpu_memory_bytes"]
    assert report["latency_over_floor"] == pytest.approx(report["latency_ms"]["p50"] / report["floor_ms"])
    assert (len(report["capacity"]["curve"]), report["capacity"]["machines"]) == (5, 1)


def test_random_weights_need_only_the_config_and_leave_nothing_behind(tiny_qwen, tmp_path):
    (tmp_path / "shapes").mkdir()
    (tmp_path / "shapes/config.json").write_bytes((tiny_qwen / "config.json").read_bytes())
    flags = ("--model", tmp_path / "shapes", "--precision", "fp16", "--cache-dir", tmp_path / "cache")
    done = run_command(*BRIEFLY, *flags, "--random-weights")
    assert all(part in done.stdout for part in ("(random weights)", "712 tokens", "p99", "floor")), (
        done.stderr
    )
    assert list((tmp_path / "cache").iterdir()) == []


def test_a_server_gets_distinct_jobs_and_its_key(server):
    server.reply = lambda job: {"model": "theirs", "answers": job["questions"]}
    done = run_command(*BRIEFLY, "--url", server.url, "--json", TYPESAFE_API_KEY="key")
    assert json.loads(done.stdout)["model"] == "theirs"
    paths, keys, states = map(set, zip(*server.seen, strict=True))
    assert (paths, keys, len(states)) == ({"/v1/systemone"}, {"Bearer key"}, len(server.seen))


def test_a_server_that_answers_nothing_is_not_called_fast(server):
    server.reply = lambda _: {"answers": {}}
    done = run_command(*BRIEFLY, "--url", server.url)
    assert (done.returncode, "not with an answer to each question" in done.stderr) == (1, True)


def test_a_server_is_asked_for_the_named_task(server):
    server.reply = lambda job: {"model": job["model"], "answers": job["questions"]}
    done = run_command(*BRIEFLY, "--url", server.url, "--task", "routing", "--json")
    assert json.loads(done.stdout)["model"] == "routing"
