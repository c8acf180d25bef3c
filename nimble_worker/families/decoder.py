"""What all decoders share: the nimble and chat layouts, one graph, and one runner."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel, PositiveInt

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log
from nimble_worker.engine.decoder_runner import DecoderSpec
from nimble_worker.families.chat_contract import MOST_TOKENS, ChatContract, read_frame, special_tokens
from nimble_worker.families.family import GRAPH_FILE, Description, Family, ModelFiles
from nimble_worker.families.miniature import random_plan
from nimble_worker.families.schema_config import stated_contract
from nimble_worker.graph.builder import Device, GraphBuilder, Precision, Target
from nimble_worker.graph.decoder import Decoder, build_decoder
from nimble_worker.prompts.chat import ChatLayout
from nimble_worker.prompts.nimble import Contract, NimbleLayout, nimble_contract
from nimble_worker.prompts.plan import Layout, Plan, Tokenizer, Tokens


class DecoderFamily(Family):
    contracts: ClassVar[Mapping[str, type[BaseModel]]] = {"nimble": Contract, "chat": ChatContract}

    max_position_embeddings: PositiveInt = 2048
    is_causal: Literal[True] = True
    use_bidirectional_attention: Literal[False] | None = None

    @abstractmethod
    def read(self, checkpoint: Checkpoint) -> Decoder:
        """The checkpoint's tensors, as layers."""

    def target(
        self, device: Device, precision: Precision | Literal["auto"], tunings: Sequence[str]
    ) -> Target:
        if device == "cuda" and precision == "fp32":
            raise SettingsError(
                "precision: CUDA's attention over a shared prefix has no fp32; use fp16 or the CPU"
            )
        return super().target(device, precision, tunings)

    def describe(self, files: ModelFiles, layout: str) -> Description:
        stated = [*filter(None, map(stated_contract, files.sources[files.pinned :]))]
        if layout == "chat":
            if stated and self.layouts[0] == "chat":
                raise SettingsError(
                    f"layout: {files.sources[-1].label} was trained on another prompt; give --layout nimble"
                )
            chat = self._chat_contract(files)
            return Description(layout, chat.context_length, chat)
        if not stated and not files.pinned:
            log.info("this checkpoint gets Nimble's prompt; for its own chat template, use --layout chat")
        contract = stated[-1] if stated else nimble_contract()
        longest = min(contract.max_prompt_tokens, self.max_position_embeddings)
        if contract == nimble_contract():
            return Description(layout, longest)
        # Its base's own tokenizer splits combining marks differently.
        return Description(layout, longest, contract, tokenizer_of="nimble" if files.adapters else None)

    def _chat_contract(self, files: ModelFiles) -> ChatContract:
        longest = min(self.max_position_embeddings, MOST_TOKENS)
        return ChatContract(context_length=longest, frame=read_frame(files, special_tokens(files)))

    def graphs(
        self, checkpoint: Checkpoint, target: Target, code_ids: Sequence[int], max_tokens: int
    ) -> dict[str, GraphBuilder]:
        return {GRAPH_FILE: build_decoder(self.read(checkpoint), target, code_ids, max_tokens)}

    @classmethod
    def layout(cls, description: Description, tokenizer: Tokenizer) -> Layout:
        if description.layout == "chat":
            chat = description.required_contract(ChatContract)
            return ChatLayout(tokenizer, chat.frame, chat.context_length)
        contract = description.contract
        if len(tokenizer.encode_template("<|im_start|>")) > 1:
            log.warning(
                "this model reads the nimble layout's ChatML markers as plain text", use="--layout chat"
            )
        return NimbleLayout(
            tokenizer, contract if isinstance(contract, Contract) else None, description.max_prompt_tokens
        )

    @classmethod
    def runner_spec(
        cls, folder: Path, description: Description, cached_prefixes: Sequence[Tokens]
    ) -> DecoderSpec:
        contract = description.contract
        prefill = contract.prefill_length if isinstance(contract, ChatContract) else None
        return DecoderSpec(folder / GRAPH_FILE, description.max_prompt_tokens, cached_prefixes, prefill)

    def trial_plan(self, block: int) -> Plan:
        return random_plan(cached_tokens=block)
