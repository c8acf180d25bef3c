"""Does a fleet lose a job, or change an answer, when things break? Run it with `make chaos`.

Three real agents serve a catalogue behind a real balancer and two gateways. Two of its tasks are trained on
an encoder; a twentieth of the jobs go to a third, on a tiny random decoder. Clients that never retry send
jobs through the gateways while each fault of chaos_faults.py strikes in turn, and then straight to Paddler
during a rolling restart. It exits with 1 unless every job is answered with the bits that it gets alone,
every slot is free after every fault, no job costs more than two workers, and memory stays level.
"""

import argparse
import itertools
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.chaos_faults import WORKERS, Act, Chaos
from benchmarks.chaos_load import MOOD, compare_with_solo, straight_to_paddler, through_gateways
from benchmarks.fleet_rig import Fleet
from tests import tiny_models

# Paddler's only way to notice a frozen worker. Its default of 30 seconds would only lengthen the run.
_SHORT_ITEM_TIMEOUT = ("--inference-item-timeout", 3000)
_TICKETS = Path(__file__).resolve().parents[1] / "examples" / "export" / "april.csv"
# Each is run alone afterwards, so a longer run sends them again.
_MOST_DISTINCT_JOBS = 10_000
_MOST_GROWTH = 1.05


@dataclass(frozen=True)
class Report:
    acts: list[Act]
    answers_by_task: dict[str, int]
    wrong_answers: list[int]

    @property
    def violations(self) -> list[str]:
        found = [f"{task} gave no answer" for task, count in self.answers_by_task.items() if not count]
        if self.wrong_answers:
            found.append(
                f"{len(self.wrong_answers)} answers differ from solo, as job {self.wrong_answers[0]}"
            )
        for act in self.acts:
            if act.errors:
                found.append(f"{act.name}: {len(act.errors)} failures, the first: {act.errors[0]}")
            if act.slots_left_busy:
                found.append(f"{act.name}: {act.slots_left_busy} slots stayed busy")
            if act.name.startswith("job ") and act.workers_lost > 2:
                found.append(f"{act.name}: it cost {act.workers_lost} workers")
        for process, (before, after) in self.memory.items():
            if after > before * _MOST_GROWTH:
                found.append(f"{process} grew from {before:.0f} to {after:.0f} MB")
        return found

    @property
    def memory(self) -> dict[str, tuple[float, float]]:
        return next(act.resident_megabytes for act in self.acts if act.name == "no fault")


def run(paddler: str, jobs: int, encoders: Sequence[object], folder: Path) -> Report:
    """At least `jobs` go through the gateways, half of them with no fault."""
    database, solo_cache = folder / "state.json", folder / "solo-cache"
    catalogues = _write_catalogues(encoders, folder, solo_cache)
    with Fleet(paddler, "--state-database", database.as_uri(), *_SHORT_ITEM_TIMEOUT, folder=folder) as fleet:
        chaos = Chaos(fleet, catalogues, database, folder / "cache")
        gateways = through_gateways([str(gateway.address) for gateway in chaos.gateways])
        numbers = itertools.cycle(range(min(jobs, _MOST_DISTINCT_JOBS)))
        fleet.await_serving(WORKERS)
        faults = [
            chaos.worker_drained,
            chaos.worker_killed,
            chaos.worker_frozen,
            chaos.device_failed,
            chaos.device_gave_nan,
            chaos.device_hung,
            chaos.job_killed_workers,
            chaos.job_hung_workers,
            chaos.weights_overwritten_and_cut,
            chaos.bad_clients,
            chaos.descriptors_ran_out,
            chaos.catalogue_swapped_on_a_full_disk,
            chaos.balancer_restarted,
            chaos.balancer_killed_and_state_forgotten,
            chaos.catalogue_swapped_back,
        ]
        each = math.ceil(jobs / 2 / len(faults))
        acts = [chaos.play(fault, gateways, numbers, each) for fault in faults]
        acts.append(chaos.play(chaos.no_fault, gateways, numbers, math.ceil(jobs / 2)))
        acts.append(chaos.play(chaos.rolling_restart, straight_to_paddler(fleet.inference), numbers, each))
    tasks = [task for catalogue in catalogues for task in sorted(catalogue.iterdir())]
    counts, wrong = compare_with_solo(chaos.outcomes, tasks, device="cpu", threads=1, cache_dir=solo_cache)
    return Report(acts, dict(counts), wrong)


def _write_catalogues(encoders: Sequence[object], folder: Path, cache: Path) -> list[Path]:
    """The second has the same `refund`, and its other tasks on other models."""

    def write(task: Path, model: object, *command: object) -> None:
        flags = ("--model", model, "--output", task, "--device", "cpu", "--cache-dir", cache)
        program = [sys.executable, "-m", "nimble_worker", *map(str, command + flags)]
        if (ran := subprocess.run(program, capture_output=True, text=True)).returncode:
            raise ChildProcessError(ran.stderr)

    catalogues, decoders, mood = [folder / "v1", folder / "v2"], _write_models(folder), folder / "mood.json"
    mood.write_text(json.dumps(MOOD))
    for catalogue, encoder, decoder in zip(catalogues, encoders, decoders, strict=True):
        write(catalogue / "team", encoder, "train", _TICKETS, "--label-column", "team")
        write(catalogue / "mood", decoder, "pack", "--questions", mood)
    write(catalogues[0] / "refund", encoders[0], "train", _TICKETS, "--label-column", "refund")
    shutil.copytree(catalogues[0] / "refund", catalogues[1] / "refund")
    return catalogues


def _write_models(folder: Path) -> list[Path]:
    llama = tiny_models.write_llama(folder / "tiny-llama")
    # A worker starts by running its longest prompt.
    (llama / "config.json").write_text(
        json.dumps(tiny_models.LLAMA_CONFIG | {"max_position_embeddings": 1536})
    )
    return [llama, tiny_models.write_t5(folder / "tiny-t5")]


def show(report: Report) -> None:
    print("| Fault | Jobs struck | Jobs sent | Failed | Slots left busy | Workers replaced | Seconds |")
    print("|---" * 7 + "|")
    for act in report.acts:
        counts = (act.jobs_struck, act.jobs, len(act.errors), act.slots_left_busy, act.workers_lost)
        print(f"| {act.name} | {' | '.join(map(str, counts))} | {act.seconds:.1f} |")
    same = ", ".join(f"{count} of {task}" for task, count in report.answers_by_task.items())
    print(f"\nAnswers with the bits of a solo run: {same}. Others: {len(report.wrong_answers)}.")
    for process, (before, after) in report.memory.items():
        print(f"With no fault, {process} went from {before:.1f} to {after:.1f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paddler", default="paddler", help="the balancer's binary")
    parser.add_argument("--jobs", type=int, default=110_000, help="the least to send through the gateways")
    parser.add_argument(
        "--encoders", nargs=2, default=["minilm", "multilingual"], help="before and after a swap"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder in which to leave the logs")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        report = run(
            options.paddler, options.jobs, options.encoders, (options.keep or Path(scratch)).resolve()
        )
    if options.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        show(report)
    if report.violations:
        raise SystemExit("\n".join(report.violations))


if __name__ == "__main__":
    main()
