"""Calibrates a text classifier, saves both in one folder, and serves them in a pipeline.

Needs `transformers`, and a CSV file of texts that the model was not trained on. Its columns are
`text` and `label`, the number of the class.
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import order_calib as oc
from order_calib.integrations.transformers import attach, load

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the CSV file")
    parser.add_argument("folder", type=Path, help="where to save the calibrated model")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    args = parser.parse_args()

    with args.table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    texts, labels = [row["text"] for row in rows], torch.tensor([int(row["label"]) for row in rows])
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model)
    loader = (
        {
            **tokenizer(texts[i : i + BATCH], padding=True, truncation=True, return_tensors="pt"),
            "labels": labels[i : i + BATCH],
        }
        for i in range(0, len(texts), BATCH)
    )
    logits = torch.cat([logits for logits, _ in oc.batches(model, loader)])

    # The first half fits, and the second half tests.
    (val, test), (val_labels, test_labels) = logits.chunk(2), labels.chunk(2)
    calibrator = oc.fit(val, val_labels)
    temperature = oc.fit(val, val_labels, method="temperature")
    outputs = {"raw": test, "temperature": temperature(test), "oc.fit": calibrator(test)}
    print(oc.metrics.compare(outputs, test_labels))

    attach(model, calibrator).save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)

    model = load(AutoModelForSequenceClassification, args.folder)
    classify = pipeline("text-classification", model, tokenizer=tokenizer)
    answer = classify(texts[-1], truncation=True)[0]
    print(f"\n{texts[-1]!r} is {answer['label']}.")
    print(f"The pipeline says {answer['score']:.4f}, for a raw {test[-1].softmax(0).max():.4f}.")
    print(f"The calibrator itself says {calibrator.predict_proba(test)[-1].max():.4f}.")


if __name__ == "__main__":
    main()
