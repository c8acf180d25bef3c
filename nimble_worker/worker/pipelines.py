"""All that a `--model` stands for, on its devices: a pipeline for each task, and each model only once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.task_names import task_named

if TYPE_CHECKING:
    from nimble_worker.worker.pipeline import Pipeline


@dataclass(frozen=True)
class Pipelines:
    """`keys` has each task's model. `opened` has, by key, the models that were not loaded before."""

    by_task: Mapping[str, "Pipeline"]
    keys: Mapping[str, str]
    opened: Mapping[str, "Pipeline"] = field(default_factory=dict)
    default: str | None = None
    is_catalogue: bool = False
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, only: "Pipeline") -> "Pipelines":
        """One that shares its model with no other."""
        return cls({only.name: only}, {only.name: (key := str(id(only)))}, {key: only})

    def task_for(self, name: str | None) -> str:
        """Raises InvalidJobError. Outside a catalogue, the one task answers to any name."""
        return task_named(name if self.is_catalogue else None, self.by_task, self.default)

    def close(self) -> None:
        for pipeline in self.opened.values():
            pipeline.close()


def open_pipelines(
    settings: ModelSettings,
    on_progress: OnProgress,
    loaded: Mapping[str, "Pipeline"],
    *,
    to_serve: bool,
) -> Pipelines:
    """The models in `loaded` are shared. `to_serve`, what cannot answer every job fails now."""
    from nimble_worker.store.catalogues import naming
    from nimble_worker.worker.pipeline import Pipeline
    from nimble_worker.worker.startup import find_tasks

    tasks = find_tasks(settings, on_progress)
    by_task, opened = dict[str, Pipeline](), dict[str, Pipeline]()
    keys = {name: found.model.key for name, found in tasks.by_name.items()}
    pipelines = Pipelines(by_task, keys, opened, tasks.default, tasks.is_catalogue)
    try:
        for name, found in tasks.by_name.items():
            with naming(name if tasks.is_catalogue else None):
                shared = loaded.get(keys[name]) or opened.get(keys[name])
                if shared:
                    by_task[name] = shared.for_task(found)
                else:
                    by_task[name] = opened[keys[name]] = Pipeline(settings, on_progress, found=found)
                if to_serve:
                    by_task[name].require_answers()
                    if not shared:
                        by_task[name].warm_up()
    except BaseException:
        pipelines.close()
        raise
    return pipelines
