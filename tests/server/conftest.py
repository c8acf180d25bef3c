import pytest

from nimble_worker import Classifier
from tests.server.rig import FakePipeline, Running


@pytest.fixture
def scorer():
    return FakePipeline()


@pytest.fixture
def serve(scorer):
    started = []

    def start(**settings):
        started.append(Running(lambda: scorer, **settings))
        return started[-1].when_ready()

    yield start
    scorer.release()
    for running in started:
        running.stop()


@pytest.fixture
def api(serve):
    return serve()


@pytest.fixture(scope="package")
def classifier(tiny_llama):
    with Classifier(tiny_llama, device="cpu", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="package")
def tiny_api(classifier):
    running = Running(lambda: classifier._pipeline, questions="sentiment")
    yield running.when_ready()
    running.stop()
