"""Runs an encoder-decoder's trees: each prefix through the encoder, and its branches as one trie."""

from collections.abc import Iterator, Sequence
from itertools import islice

from nimble_worker.engine.packing import Arrays
from nimble_worker.engine.session import Interrupt, Session
from nimble_worker.engine.tries import Trie, pack_one, pack_together, runs_of
from nimble_worker.prompts.plan import Rows, Tree


class T5Runner:
    def __init__(self, session: Session, max_tokens: int) -> None:
        self._session, self._max_tokens = session, max_tokens

    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]:
        readings: dict[int, Rows] = {}
        for run, feed in self._runs(trees):
            picked = iter(self._session.run(feed, interrupt)[0].tolist())
            for index in run:
                readings[index] = [[*islice(picked, len(branch))] for branch in trees[index].branches]
        return [readings[index] for index in range(len(trees))]

    def try_largest(self, interrupt: Interrupt) -> None:
        """The prompt lists every reply, so together they are no longer than it is."""
        longest = (0,) * self._max_tokens
        self.run([Tree(longest, (longest,))], interrupt)

    def _runs(self, trees: Sequence[Tree]) -> Iterator[tuple[list[int], Arrays]]:
        """Each run's trees, by their index, and its inputs."""
        prompts, tries = [tree.prefix for tree in trees], [Trie.of(tree.branches) for tree in trees]
        if self._session.takes("encoder_slots"):
            for run in runs_of(prompts, tries):
                yield run, pack_together([prompts[index] for index in run], [tries[index] for index in run])
        else:
            for index, (prompt, trie) in enumerate(zip(prompts, tries, strict=True)):
                yield [index], pack_one(prompt, trie)
