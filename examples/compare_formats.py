"""Measure what quantising costs a model: how far its predictions of a text move from float32's.

python examples/compare_formats.py
python examples/compare_formats.py --model my-checkpoint --text my.txt Q8_0.gguf Q4_K_M.gguf
"""

import argparse
import os
from pathlib import Path

import fusewright as fw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", help="GGUF files of the same model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    os.environ["FUSEWRIGHT_KEEP_PACKED"] = "1"  # or a CPU would report the sizes of unpacked weights

    llm = fw.load(arguments.model, dtype="float32")
    text = " ".join(arguments.text.read_text("utf-8-sig").split())
    ids = llm.tokenizer(text)["input_ids"][: min(arguments.tokens, llm.max_context)]
    exact = llm.logits(ids, prefill=len(ids)).log_softmax(-1)

    sources = {format: (arguments.model, format) for format in ("int8", "fp8", "int4")}
    sources |= {Path(file).name: (file, None) for file in arguments.files}
    print(f"{len(ids):,} tokens\n{'format':<24}{'MiB':>8}{'mean KL':>10}{'same top token':>16}")
    for name, (source, format) in sources.items():
        llm = fw.load(source, dtype="float32", quantize=format)
        rounded = llm.logits(ids, prefill=len(ids)).log_softmax(-1)
        divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
        same = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
        print(f"{name:<24}{llm.weight_bytes / 2**20:>8,.0f}{divergence:>10.4f}{same:>16.1%}")


if __name__ == "__main__":
    main()
