"""Calibrates a causal language model on a text, and decodes through the calibrator.

Needs `transformers`. The default text is the language reference that ships with Python.
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import order_calib as oc
from order_calib.integrations.transformers import LogitsProcessor

CONTEXT, BATCH = 128, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--tokens", type=int, default=8192, help="the most to fit on, and to test on"
    )
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    default = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())
    text = args.text.read_text("utf-8") if args.text else default
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    passages = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    if len(passages) < 2:
        parser.error(f"the text must have {2 * CONTEXT} tokens or more, and it has {len(tokens)}")
    # The first half fits, and the second half tests.
    fitting, testing = (
        half[: max(1, args.tokens // CONTEXT)].split(BATCH) for half in passages.chunk(2)
    )

    calibrator = oc.fit(oc.batches(model, fitting, next_token=True))
    print(calibrator.report, end="\n\n")

    maps = {
        "Raw": lambda logits: logits,
        "Temperature": lambda logits: logits / calibrator.report.temperature,
        "Calibrated": calibrator,
    }
    totals, changed = {name: oc.metrics.Accumulator() for name in maps}, 0
    for logits, labels in oc.batches(model, testing, next_token=True):
        results = {name: f(logits) for name, f in maps.items()}
        for name, total in totals.items():
            total.update(results[name], labels)
        changed += int((results["Calibrated"].argmax(-1) != logits.argmax(-1)).sum())
    for name, total in totals.items():
        print(
            f"{name:12} NLL {total.nll():.5f}  ECE {total.ece():.2%}  accuracy "
            f"{total.accuracy():.2%}"
        )
    print(f"{changed} of {int(totals['Raw'].top_label_bins().weight.sum())} greedy tokens changed.")

    prompts = testing[0][:, :16].to(model.device)
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": 32, "do_sample": False}
    options["pad_token_id"] = tokenizer.eos_token_id
    plain = model.generate(prompts, **options)
    options["logits_processor"] = [LogitsProcessor(calibrator)]
    calibrated = model.generate(prompts, **options)
    print(f"Greedy decoding gives the same tokens: {torch.equal(plain, calibrated)}.")

    options |= {"max_new_tokens": 8, "num_beams": 4, "length_penalty": 0.0}
    beams = model.generate(prompts, **options, return_dict_in_generate=True, output_scores=True)
    print("\nBeam search, with the calibrated probability of each continuation:")
    for sequence, score in zip(beams.sequences, beams.sequences_scores, strict=True):
        print(f"{score.exp():9.2e}  {tokenizer.decode(sequence[prompts.shape[1] :])!r}")


if __name__ == "__main__":
    main()
