"""transformers as a peer. Arguments: the checkpoint's folder, and a JSON object of options."""

import base64
import json
import sys
from itertools import takewhile
from operator import eq

import torch
import transformers
from serving import serve
from torch.nn.utils.rnn import pad_sequence

folder, options = sys.argv[1], json.loads(sys.argv[2])
device = options.get("device", "cpu")
torch.set_num_threads(options["threads"])
config = transformers.AutoConfig.from_pretrained(folder)
loader = getattr(transformers, config.architectures[0])
model = (
    loader.from_pretrained(folder, dtype=getattr(torch, options.get("dtype", "float32"))).to(device).eval()
)


def padded(rows):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)


def pictured(tiles, rows):
    """The tiles as LFM2-VL's processor gives them, for each of `rows`, but padded only to the largest."""
    from transformers.models.lfm2_vl.image_processing_lfm2_vl import convert_image_to_patches

    side, patches = config.vision_config.patch_size, []
    for shape, data in tiles:
        pixels = torch.frombuffer(bytearray(base64.b64decode(data)), dtype=torch.uint8).view(1, *shape)
        patches.append(convert_image_to_patches(pixels.permute(0, 3, 1, 2) / 127.5 - 1, side)[0])
    return {
        "pixel_values": pad_sequence(patches * rows, batch_first=True).to(device),
        "pixel_attention_mask": padded([[1] * len(tile) for tile in patches] * rows),
        "spatial_shapes": padded([[shape[0] // side, shape[1] // side] for shape, _ in tiles] * rows),
    }


@torch.inference_mode()
def row_per_question(prefix, branches, *tiles):
    """Rows go in batches of about 8,192 tokens, and only the codes' logits are computed."""
    rows, head, logits = [prefix + branch for branch in branches], model.lm_head.weight[options["codes"]], []
    step = max(1, 8192 // len(rows[0]))
    for start in range(0, len(rows), step):
        batch = rows[start : start + step]
        images = pictured(tiles, len(batch)) if tiles else {}
        hidden = model.model(input_ids=padded(batch), **images, use_cache=False).last_hidden_state
        logits += (hidden[range(len(batch)), [len(row) - 1 for row in batch]] @ head.T).float().tolist()
    return logits


kept_cache, kept_tokens = transformers.DynamicCache(), []


@torch.inference_mode()
def shared_prefix(prefix, branches):
    """The prefix resumes from what it shares with the last job's. The branches are one masked sequence."""
    shared = sum(takewhile(bool, map(eq, kept_tokens, prefix[:-1])))
    if dropped := kept_cache.get_seq_length() - shared:
        kept_cache.crop(-dropped)
    kept_tokens[:] = prefix
    model.model(input_ids=padded([prefix[shared:]]), past_key_values=kept_cache)
    lengths = torch.tensor([len(branch) for branch in branches], device=device)
    owners = torch.repeat_interleave(lengths)
    seen = torch.cat([owners.new_ones(len(owners), len(prefix)), (owners[:, None] == owners).tril()], 1)
    hidden = model.model(
        input_ids=padded([[token for branch in branches for token in branch]]),
        position_ids=padded([[len(prefix) + n for branch in branches for n in range(len(branch))]]),
        attention_mask=seen.bool()[None, None],
        past_key_values=kept_cache,
    ).last_hidden_state
    return (hidden[0, lengths.cumsum(0) - 1] @ model.lm_head.weight[options["codes"]].T).float().tolist()


@torch.inference_mode()
def likelihoods(prefix, branches):
    """The encoder runs once, and the options go through the decoder as one batch."""
    encoded, labels, cache = model.get_encoder()(padded([prefix])).last_hidden_state, padded(branches), None
    if options.get("share_cross_attention"):
        # Left to itself, transformers projects the encoder's output again for every option.
        cross = transformers.DynamicCache()
        for index, block in enumerate(model.decoder.block):
            attention = block.layer[1].EncDecAttention
            parts = (
                p(encoded).unflatten(-1, (config.num_heads, -1)).transpose(1, 2)
                for p in (attention.k, attention.v)
            )
            cross.update(*parts, index)
            layer = cross.layers[index]
            layer.keys, layer.values = (
                x.expand(len(branches), -1, -1, -1) for x in (layer.keys, layer.values)
            )
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), cross)
    logits = model(
        encoder_outputs=(encoded.expand(len(branches), -1, -1),),
        decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels),
        past_key_values=cache,
        use_cache=cache is not None,
    ).logits
    picked = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0].tolist()
    return [row[: len(branch)] for row, branch in zip(picked, branches, strict=True)]


decoder = shared_prefix if options.get("share_prefix") else row_per_question
serve(
    likelihoods if config.is_encoder_decoder else decoder,
    f"transformers {transformers.__version__}, torch {torch.__version__}",
)
