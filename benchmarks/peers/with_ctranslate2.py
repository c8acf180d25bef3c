"""CTranslate2 in int8 as a peer. Arguments: a T5 checkpoint's folder, and a JSON object of options."""

import json
import os
import sys
import tempfile

from serving import serve

folder, options = sys.argv[1], json.loads(sys.argv[2])
os.environ.update(options.get("environment", {}))  # read when the library loads

import ctranslate2  # noqa: E402
import transformers  # noqa: E402

tokenizer, workers = transformers.AutoTokenizer.from_pretrained(folder), options.get("workers", 1)
with tempfile.TemporaryDirectory() as scratch:
    ctranslate2.converters.TransformersConverter(folder).convert(scratch, quantization="int8", force=True)
    translator = ctranslate2.Translator(
        scratch, compute_type="int8", inter_threads=workers, intra_threads=options["threads"] // workers
    )


def likelihoods(prefix, branches):
    """It cannot share an encoding between targets, so each option has its own. It adds the end token."""
    source = tokenizer.convert_ids_to_tokens(prefix)
    targets = [tokenizer.convert_ids_to_tokens(branch[:-1]) for branch in branches[: options.get("only")]]
    results = translator.score_batch(
        [source] * len(targets), targets, max_batch_size=-(-len(targets) // workers), max_input_length=0
    )
    return [result.log_probs for result in results]


serve(likelihoods, f"CTranslate2 {ctranslate2.__version__}")
