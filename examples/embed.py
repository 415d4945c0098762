"""Searches with a compiled embedding model, and reranks with a compiled cross-encoder.

pip install sentence-transformers
"""

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import gaudi_compile

QUERY = "How do plants get their energy?"
PASSAGES = [
    "The Rhine flows from the Alps to the North Sea.",
    "Leaves turn sunlight, water and carbon dioxide into sugar, which feeds the rest of the plant.",
    "A power plant burns gas to make electricity.",
    "Bread needs flour, water, yeast and salt.",
]


def main() -> None:
    embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    embedder = torch.compile(embedder, backend="gaudi")
    reranker = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    reranker.compile(backend="gaudi")  # the same, in place

    with gaudi_compile.record() as report:
        vectors = embedder.encode([QUERY, *PASSAGES], convert_to_tensor=True)
        nearest = [PASSAGES[at] for at in (vectors[1:] @ vectors[0]).topk(2).indices]
        scores = reranker.predict([(QUERY, passage) for passage in nearest])
    for score, passage in sorted(zip(scores, nearest, strict=True), reverse=True):
        print(f"{score:6.2f}  {passage}")
    print(f"\n{report}")


if __name__ == "__main__":
    main()
