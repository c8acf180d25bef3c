"""A sentence encoder on each peer. Arguments: its repository, and a JSON object of options.

Each line in is a list of texts, and each line out the seconds from those texts to their unit vectors.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

name, options = sys.argv[1], json.loads(sys.argv[2])
os.environ.update(options.get("environment", {}))  # read when the libraries load

import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

threads, batch = options["threads"], options.get("batch", 32)
torch.set_num_threads(threads)
tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
tokenizer.no_padding()


def unit_mean(states):
    mean = states.mean(axis=0)
    return mean / np.linalg.norm(mean)


def sentence_transformers():
    import sentence_transformers as library

    model = library.SentenceTransformer(name, device="cpu")
    return library, lambda texts: model.encode(texts, batch_size=batch, normalize_embeddings=True)


def plain_export():
    import onnxruntime as library

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(name)

        def forward(self, ids, mask):
            return self.model(input_ids=ids, attention_mask=mask).last_hidden_state

    example = torch.tensor([[101, 102, 103], [101, 102, 0]])
    axes = {key: {0: "texts", 1: "tokens"} for key in ("ids", "mask")}
    settings = library.SessionOptions()
    settings.intra_op_num_threads = options.get("own_threads", threads)
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{scratch}/model.onnx"
        inputs = (example, (example > 0).long())
        torch.onnx.export(
            Encoder().eval(), inputs, path, input_names=[*axes], dynamic_axes=axes, dynamo=False
        )
        session = library.InferenceSession(path, settings, providers=["CPUExecutionProvider"])

    def encode(text):
        ids = np.array([tokenizer.encode(text).ids])
        return unit_mean(session.run(None, {"ids": ids, "mask": np.ones_like(ids)})[0][0])

    return library, lambda texts: [encode(text) for text in texts]


def ctranslate2():
    import ctranslate2 as library

    workers = options.get("workers", 1)
    with tempfile.TemporaryDirectory() as scratch:
        library.converters.TransformersConverter(name).convert(scratch, quantization="int8", force=True)
        encoder = library.Encoder(
            scratch, compute_type="int8", inter_threads=workers, intra_threads=threads // workers
        )

    def forward(rows):
        states = np.asarray(encoder.forward_batch(rows).last_hidden_state)
        return [unit_mean(state[: len(row)]) for state, row in zip(states, rows, strict=True)]

    def encode(texts):
        """Sorted by length, so that little is padding."""
        rows = [encoded.ids for encoded in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        batches = [[rows[index] for index in order[at : at + batch]] for at in range(0, len(rows), batch)]
        found = [vector for vectors in pool.map(forward, batches) for vector in vectors]
        return [found[place] for place in np.argsort(order)]

    pool = ThreadPoolExecutor(workers + 1)
    return library, encode


replies, sys.stdout = sys.stdout, sys.stderr
library, encode = {"st": sentence_transformers, "onnx": plain_export, "ct2": ctranslate2}[options["engine"]]()
print(json.dumps(f"{library.__name__} {library.__version__}"), file=replies, flush=True)
for line in sys.stdin:
    texts, labels = json.loads(line)
    if labels:
        from sklearn.linear_model import LogisticRegression
    started = time.perf_counter()
    vectors = encode(texts)
    if labels:
        LogisticRegression(C=30, max_iter=300).fit(vectors, labels)
    print(json.dumps([time.perf_counter() - started, vectors[0].tolist()]), file=replies, flush=True)
