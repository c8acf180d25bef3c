"""A model's graphs without its weights, which are neither downloaded nor read."""

from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from nimble_worker.core.errors import CorruptModelError
from nimble_worker.core.settings import ModelSettings
from nimble_worker.engine.devices import Device
from nimble_worker.store.built import GRAPH_FILE, MANIFEST_FILE, VISION_GRAPH_FILE, read_manifest
from nimble_worker.store.resolve import finished_folder
from nimble_worker.worker.preparation import graphs_without_weights


@dataclass(frozen=True)
class Outline:
    graph: onnx.ModelProto
    tower: onnx.ModelProto | None = None
    is_foreign: bool = False


def outline_of(settings: ModelSettings, device: Device) -> Outline:
    folder = finished_folder(settings)
    if folder is None:
        builders = graphs_without_weights(settings, device)
        tower = builders.get(VISION_GRAPH_FILE)
        return Outline(builders[GRAPH_FILE].finish(), tower.finish() if tower else None)
    if not (folder / MANIFEST_FILE).is_file():
        return Outline(_read(folder / "model.onnx"), is_foreign=True)
    has_tower = read_manifest(folder).vision_graph is not None
    return Outline(_read(folder / GRAPH_FILE), _read(folder / VISION_GRAPH_FILE) if has_tower else None)


def _read(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise CorruptModelError(f"{path} is not an ONNX model: {error}") from error
    if not model.graph.node:
        raise CorruptModelError(f"{path} holds no graph; copy or pull it again")
    return model
