"""Semantic search on binary embeddings, with its recall against float search.

The documents are the one-line summaries of functions in NumPy, SciPy and Python's own library.
"""

import argparse
import importlib
import inspect

import matplotlib.pyplot as plt
import numpy as np
from sentence_transformers import SentenceTransformer

import oddmul as om

MODULES = "os shutil itertools math statistics numpy numpy.linalg scipy.linalg scipy.signal scipy.special scipy.stats"
QUESTION = "delete a folder and everything in it"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--documents", type=int, default=2000, help="the most to use")
parser.add_argument("--picture", default="semantic_search.png")
options = parser.parse_args()

summaries = {}
for module in map(importlib.import_module, MODULES.split()):
    for name, member in sorted(vars(module).items()):
        lines = [line for line in (inspect.getdoc(member) or "").splitlines() if line[:1].isupper()]
        if callable(member) and not name.startswith("_") and lines:
            summaries.setdefault(lines[0], f"{module.__name__}.{name}")
texts = list(summaries)[: options.documents]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
embeddings = model.encode([QUESTION, *texts], normalize_embeddings=True)
centre = embeddings[1:].mean(0)  # centring makes each bit split the documents evenly
bits = om.BitMatrix.from_signs(embeddings - centre)
question, documents, floats = bits[0], bits[1:], embeddings[1:]

print(f"{len(texts)} documents take {documents.nbytes:,} bytes as bits and {floats.nbytes:,} as floats.\n{QUESTION!r}:")
for distance, row in zip(*om.binary.nearest(question, documents, 3)):
    print(f"  {distance} bits from {summaries[texts[row]]}: {texts[row]}")

# Each document is a query too. How many of its 10 nearest others, by floats, are among its best by bits?
wanted = np.argsort(-floats @ floats.T, axis=1)[:, 1:11]
found = om.binary.nearest(documents, documents, 101)[1][:, 1:]
recall = (found[:, :, None] == wanted[:, None, :]).any(2).cumsum(1).mean(0) / 10
print(f"Recall of the float top 10: {recall[9]:.0%} in 10 candidates, {recall[39]:.0%} in 40.")

plt.plot(np.arange(10, 101), recall[9:])
plt.gca().set(xlabel="candidates from Hamming search", ylabel="recall of the float top 10", ylim=(0, 1.02))
plt.savefig(options.picture)
