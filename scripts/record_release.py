"""Records tests/released/fixtures with the code of the released commit.

    git worktree add ../released 033b5bf
    python scripts/record_release.py ../released

Run it only to pin something more. A test that fails there is mended in the package.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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


PARTS = {"builds": record_builds}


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
            PARTS[part](Path(scratch, part), Path(scratch, "cache"))


if __name__ == "__main__":
    main()
