"""What text encoders share: windows, sentence-transformers' settings, and the runner."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import BaseModel, PositiveInt

from nimble_worker.core.errors import ModelError
from nimble_worker.engine.encoder_runner import EncoderSpec, padded
from nimble_worker.families.encoders.family import EncoderContract, EncoderFamily
from nimble_worker.families.encoders.sentence_transformers import read_sentence_settings
from nimble_worker.families.encoders.vocabulary import tokenizer_from_vocabulary
from nimble_worker.families.family import GRAPH_FILE, Description, ModelFiles
from nimble_worker.families.miniature import VOCABULARY
from nimble_worker.prompts.entailment import EntailmentLayout, entailed_column
from nimble_worker.prompts.plan import Layout, Plan, Tokenizer, Tokens, Tree
from nimble_worker.prompts.windows import MAX_TEXT_TOKENS, TextFormat, TextReader

# Attention's time and memory grow with the square of a window.
_LONGEST_WINDOW = 2048
_USUAL_WINDOW = 512
# Of a prefix and its branch. Attention takes another kernel for long sequences than for short ones.
_TRIAL_LENGTHS = ((3, 0), (9, 5), (16, 0), (33, 7), (261, 0), (250, 20))


class TextContract(EncoderContract):
    text: TextFormat


class TextEncoder(EncoderFamily):
    contracts: ClassVar[Mapping[str, type[BaseModel]]] = dict.fromkeys(
        ("embedding", "classes", "entailment"), TextContract
    )

    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 512
    is_decoder: Literal[False] = False
    is_causal: Literal[False] | None = None
    # sentence-transformers leaves one of these in a cross-encoder's config.
    sbert_ce_default_activation_function: object = None
    sentence_transformers: object = None

    @property
    def layouts(self) -> tuple[str, ...]:
        is_nli = entailed_column([*map(str, (self.id2label or {}).values())]) is not None
        is_nli = is_nli and self.is_classifier and self.problem_type != "multi_label_classification"
        return ("entailment",) * is_nli + super().layouts

    @property
    def positions(self) -> int:
        """The longest sequence that it can read."""
        return self.max_position_embeddings

    @property
    def longest_run(self) -> int:
        """The most slots that a sequence takes, with its padding."""
        return padded(min(self.positions, _LONGEST_WINDOW))

    def window(self, files: ModelFiles) -> int:
        stated = files.json("tokenizer_config.json").get("model_max_length")
        return min(
            self.positions, stated if isinstance(stated, int) and stated > 0 else 2**31, _LONGEST_WINDOW
        )

    def describe(self, files: ModelFiles, layout: str) -> Description:
        if layout == "embedding":
            settings = read_sentence_settings(files)
            window = min(settings.max_seq_length or self.window(files), self.positions, _LONGEST_WINDOW)
            text = TextFormat(window=window, lowercase=settings.do_lower_case, prompt=settings.prompt)
            return Description(layout, MAX_TEXT_TOKENS, TextContract(pooling=settings.pooling, text=text))
        if self.label_count == 1 and (
            self.sbert_ce_default_activation_function or self.sentence_transformers
        ):
            raise ModelError("config.json: this is a reranker, which scores pairs of texts and has no labels")
        contract = TextContract(classes=self.classes(), text=TextFormat(window=self.window(files)))
        return Description(layout, MAX_TEXT_TOKENS, contract)

    def made_tokenizer(self, files: ModelFiles) -> bytes | None:
        return None if files.find("tokenizer.json") else tokenizer_from_vocabulary(files, self.model_type)

    @classmethod
    def layout(cls, description: Description, tokenizer: Tokenizer) -> Layout:
        contract = description.required_contract(TextContract)
        if description.layout == "entailment":
            return EntailmentLayout(tokenizer, contract.text.window, contract.classes)
        return contract.layout(TextReader(tokenizer, contract.text))

    @classmethod
    def runner_spec(
        cls, folder: Path, description: Description, cached_prefixes: Sequence[Tokens]
    ) -> EncoderSpec:
        contract = description.contract
        window = contract.text.window if isinstance(contract, TextContract) else _USUAL_WINDOW
        return EncoderSpec(folder / GRAPH_FILE, window)

    def trial_plan(self, block: int) -> Plan:
        random = np.random.RandomState(0)

        def tokens(count: int) -> Tokens:
            return tuple(random.randint(VOCABULARY, size=count).tolist())

        return Plan(tuple(Tree(tokens(prefix), (tokens(branch),)) for prefix, branch in _TRIAL_LENGTHS))
