"""Records tests/released/fixtures with the code of the released commit.

    git worktree add ../released 033b5bf
    python scripts/record_release.py ../released

Run it only to pin something more. A test that fails there is mended in the package.
Each run gives the same bytes, except in out.xlsx: openpyxl stamps a workbook with the time of writing.
"""

# The imports of nimble_worker name the modules of that commit, which need not exist here.
# ruff: noqa: I001

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

COMMIT = "033b5bf"
TESTS = Path(__file__).resolve().parents[1] / "tests"
FIXTURES = TESTS / "released" / "fixtures"


def use_release(clone):
    """The package and the tiny checkpoints come from the clone, and tests.released from here."""

    def git(*arguments):
        return subprocess.check_output(["git", "-C", clone, *arguments], text=True)

    if not git("rev-parse", "HEAD").startswith(COMMIT) or git("status", "--porcelain"):
        sys.exit(f"{clone} is not a clean checkout of {COMMIT}")
    for variable in [name for name in os.environ if name.startswith("NIMBLE_")]:
        del os.environ[variable]
    sys.path.insert(0, str(clone))
    import nimble_worker
    import tests

    if not Path(nimble_worker.__file__).is_relative_to(clone):
        sys.exit(f"nimble_worker was imported from {nimble_worker.__file__}")
    tests.__path__.append(str(TESTS))


def write_json(name, document):
    (FIXTURES / name).write_text(json.dumps(document, indent=1) + "\n")


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def record_builds(scratch, cache):
    from nimble_worker.graphs.builder import Target
    from nimble_worker.graphs.families import GRAPH_REVISION
    from nimble_worker.models.recipe import recipe_for
    from nimble_worker.models.resolve import target_for
    from nimble_worker.models.store import built_folder
    from nimble_worker.settings import ModelSettings
    from tests.released import builds

    folders = {name: builds.pull(settings, cache) for name, settings in builds.BUILDS.items()}
    files = {name: builds.hashes_in(folder) for name, folder in folders.items()}
    for name, given in builds.CARD_BUILDS.items():
        recipe = recipe_for(settings := ModelSettings(**given))
        folders[name] = built_folder(recipe, target_for(recipe, settings, settings.device), None)
    pins = {
        "folders": {name: folder.name for name, folder in folders.items()},
        "folder_key_parts": [GRAPH_REVISION, "tiny-t5", None, repr(Target("cpu", "fp32"))],
        "files": files,
        "fingerprints": {
            name: builds.fingerprint_of(builds.BUILDS[name], cache) for name in builds.CPU_BUILDS
        },
        "tokens": {family: builds.tokens_of(family, cache) for family in builds.FAMILIES},
    }
    write_json("builds.json", pins)


def write_narrow_llama(folder, changes):
    from tests.tiny_models import LLAMA_CONFIG, VOCABULARY, byte_tokenizer, noise, write_checkpoint

    at, width = "model.layers.0", 16
    sizes = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    matrices = [f"{at}.self_attn.{part}_proj" for part in "qkvo"]
    matrices += [f"{at}.mlp.{part}_proj" for part in ("gate", "up", "down")]
    tensors = {name: noise(name, width, width, deviation=0.4) for name in matrices}
    tensors["model.embed_tokens"] = noise("embeddings", VOCABULARY, width, deviation=0.4)
    for name in ("model.norm", f"{at}.input_layernorm", f"{at}.post_attention_layernorm"):
        tensors[name] = noise(name, width, mean=1.0)
    config = LLAMA_CONFIG | sizes | changes | {"attention_bias": False}
    weights = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    return write_checkpoint(folder, config, byte_tokenizer(), weights, shards=1)


def record_folders(scratch, cache):
    """Smaller still than the tiny checkpoints, as these are committed."""
    from tests import tiny_lfm2
    from tests.released import stored
    from tests.released.rig import run

    short = {"max_position_embeddings": 1200, "num_hidden_layers": 1}
    llama = write_narrow_llama(scratch / "llama", short)
    text = tiny_lfm2.TEXT_CONFIG | short | {"num_hidden_layers": 2, "full_attn_idxs": [1]}
    tower = tiny_lfm2.VL_CONFIG["vision_config"] | {"num_hidden_layers": 1}
    vision = tiny_lfm2.write_tiny_lfm2_vl(scratch / "lfm2-vl", text_config=text, vision_config=tower)
    for model, precision in (("tiny/t5", "fp32"), (llama, "fp16"), (vision, "fp16")):
        output = emptied(FIXTURES / "built" / Path(model).name)
        run(
            "pull",
            "--model",
            model,
            "--device",
            "cpu",
            "--precision",
            precision,
            "--cache-dir",
            cache,
            "--output",
            output,
        )
    write_json("built/answers.json", {folder: stored.answer_of(folder) for folder in stored.FOLDERS})


def record_settings(scratch, cache):
    import nimble_worker
    from nimble_worker.settings import load_settings
    from tests.released import stored

    for name in ("cpu.toml", "gpu.toml"):
        shutil.copy(Path(nimble_worker.__file__).parents[1] / "agent_config" / name, FIXTURES / "settings")
    paths = {name: FIXTURES / "settings" / f"{name}.toml" for name in stored.SETTINGS_FILES}
    write_json(
        "settings/read.json", {name: load_settings({}, path).model_dump() for name, path in paths.items()}
    )


def record_reports(scratch, cache):
    from tests.released import stored
    from tests.released.rig import run

    reports = emptied(FIXTURES / "reports")
    stored.copy_inputs(scratch)
    for arguments in (stored.CALIBRATE, stored.EVAL):
        (reports / f"{arguments[0]}.json").write_text(run(*arguments, status=stored.SOME_ROWS_FAILED))
    (reports / "bench.json").write_text(run(*stored.BENCH))
    shutil.copy("calibration.json", emptied(FIXTURES / "calibration"))
    answer = stored.classify("--model", FIXTURES / "built" / "t5", "--calibration", "calibration.json")
    write_json("calibration/answer.json", answer)


def record_batches(scratch, cache):
    from nimble_worker.bulk.output import Output
    from tests.released import stored
    from tests.released.rig import run

    write = Output.write

    def interrupted(output, row, outcome):
        if output.summary.rows == stored.ROWS_KEPT:
            raise KeyboardInterrupt
        write(output, row, outcome)

    stored.copy_inputs(scratch)
    for stage, writer, status in (
        ("half-done", interrupted, 130),
        ("finished", write, stored.SOME_ROWS_FAILED),
    ):
        folder = emptied(FIXTURES / "batch" / stage)
        for name in stored.OUTPUTS:
            with patch.object(Output, "write", writer):
                run(*stored.BATCH, "--output", folder / name, status=status)


def record_surface(scratch, cache):
    from tests.paddler import listener

    # The listener here imports modules that the release lacks.
    sys.modules["tests.rigs.listener"] = listener
    from tests.released import surface

    pins = {
        "exports": {package: surface.exports(package) for package in surface.PACKAGES},
        "commands": surface.commands(),
        "settings": surface.settings(),
        "server": surface.server(scratch),
        "agent": surface.agent(scratch),
    }
    write_json("surface.json", pins)


# In this order, as the later parts run the stored t5 folder.
PARTS = {
    "builds": record_builds,
    "folders": record_folders,
    "settings": record_settings,
    "reports": record_reports,
    "batches": record_batches,
    "surface": record_surface,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path, help=f"a clean checkout of {COMMIT}")
    parser.add_argument("--only", choices=PARTS, action="append", help="default: every part")
    arguments = parser.parse_args()
    use_release(arguments.clone.resolve())
    from tests.released.rig import tiny_hub

    with tempfile.TemporaryDirectory() as scratch, tiny_hub(Path(scratch, "hub")):
        for part in arguments.only or PARTS:
            Path(scratch, part).mkdir()
            with chdir(Path(scratch, part)):
                PARTS[part](Path.cwd(), Path(scratch, "cache"))


if __name__ == "__main__":
    main()
