import copy
import math
import pickle

import pytest
import torch
import transformers

import order_calib as oc
from order_calib.integrations.transformers import FILE_NAME, LogitsProcessor, attach
from tests.samples import miscalibrated

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
PROMPTS = torch.tensor([[5, 6, 7], [9, 8, 5]])
STEPS = 5


@pytest.fixture(scope="module")
def calibrator():
    fitted = oc.fit(*miscalibrated(600, len(WORDS)))
    assert fitted.report.method == "blend"
    return fitted


def language_model():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.7}
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), bos_token_id=None, eos_token_id=None, pad_token_id=0, **sizes
    )
    return transformers.GPT2LMHeadModel(config).eval()


def classifier(**options):
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS), **sizes, **{"num_labels": len(WORDS)} | options
    )
    return transformers.DistilBertForSequenceClassification(config).eval()


def tokenizer():
    return transformers.DistilBertTokenizer({word: i for i, word in enumerate(WORDS)})


def generate(model, *processors, **options):
    return model.generate(
        PROMPTS,
        attention_mask=torch.ones_like(PROMPTS),
        logits_processor=list(processors),
        max_new_tokens=STEPS,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )


@torch.no_grad()
def calibrated_steps(calibrator, sequences, banned=()):
    logits = language_model()(sequences).logits[:, -STEPS - 1 : -1]
    logits[..., list(banned)] = -math.inf
    return calibrator(logits).log_softmax(-1)


@pytest.mark.parametrize(("attached", "banned"), [(False, ()), (False, (0, 3, 6)), (True, ())])
def test_beam_scores_are_sums_of_calibrated_log_probabilities(calibrator, attached, banned):
    model = attach(language_model(), calibrator if attached else None)
    out = generate(
        model,
        *[] if attached else [LogitsProcessor(calibrator)],
        num_beams=3,
        num_return_sequences=3,
        length_penalty=0.0,
        suppress_tokens=list(banned) or None,
    )
    steps = calibrated_steps(calibrator, out.sequences, banned)
    sums = steps.gather(-1, out.sequences[:, -STEPS:, None]).sum((1, 2))
    torch.testing.assert_close(out.sequences_scores, sums, atol=1e-4, rtol=0)
    assert sums.max() < -0.1


def test_greedy_tokens_stay_and_sampling_draws_from_the_calibrator(calibrator):
    model, processor = language_model(), LogitsProcessor(calibrator)
    assert torch.equal(generate(model, processor).sequences, generate(model).sequences)
    out = generate(model, processor, do_sample=True, top_k=0)
    expected = calibrated_steps(calibrator, out.sequences)
    torch.testing.assert_close(torch.stack(out.scores, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo().min, -1e9])
def test_masked_tokens_get_no_mass(probabilities, mask):
    x, y = miscalibrated(100, 5)
    x = (x.softmax(1) if probabilities else x).view(10, 10, 5)
    fitted = oc.fit(x, y.view(10, 10), dim=2, method="temperature", probabilities=probabilities)
    scores = torch.tensor([[1, mask, 2, 0, mask], [mask, 3, mask, mask, mask], [mask] * 5])
    out = LogitsProcessor(fitted)(None, scores)
    assert torch.equal(out == -math.inf, scores == mask)
    torch.testing.assert_close(out.exp().sum(1), torch.tensor([1.0, 1, 0]))
    assert fitted.dim == 2


def test_the_processor_refuses_what_it_would_serve_wrongly():
    x, y = miscalibrated(400, 5)
    with pytest.raises(ValueError, match="level of the logits"):
        LogitsProcessor(oc.fit(x, y, method="diag", guard=False))
    with pytest.raises(ValueError, match="next-token logits"):
        LogitsProcessor(oc.fit(x[:, 0], y == 0, method="temperature"))


def test_a_saved_model_gives_the_same_probabilities_in_a_pipeline(calibrator, tmp_path):
    model = classifier()
    model.save_pretrained(tmp_path / "plain")
    tokens = torch.tensor([tokenizer()("a c b")["input_ids"]])
    expected, keys = calibrator.predict_proba(model(tokens).logits), list(model.state_dict())

    attach(model, calibrator).save_pretrained(tmp_path / "calibrated")
    assert list(model.state_dict()) == keys
    plain, calibrated = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("plain", "calibrated")
    )
    assert calibrated.pop(FILE_NAME)
    assert calibrated == plain

    loaded = type(model).from_pretrained(tmp_path / "calibrated")
    assert not torch.allclose(loaded(tokens).logits.softmax(1), expected, atol=1e-2)
    attach(loaded, tmp_path / "calibrated")
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    pipeline = transformers.pipeline(
        "text-classification", loaded, tokenizer=tokenizer(), device=-1
    )
    scores = {entry["label"]: entry["score"] for entry in pipeline("a c b", top_k=None)}
    assert [scores[f"LABEL_{i}"] for i in range(len(WORDS))] == pytest.approx(
        expected[0].tolist(), abs=1e-5
    )
    with pytest.raises(FileNotFoundError, match=FILE_NAME):
        attach(loaded, tmp_path / "plain")


def test_attaching_replaces_and_copies_are_their_own(calibrator, tmp_path):
    model, labels = classifier(), torch.tensor([1, 2])
    raw = model(PROMPTS, labels=labels)
    expected = calibrator(raw.logits).log_softmax(1)
    attach(attach(model, calibrator), calibrator)
    loss, logits = model(PROMPTS, labels=labels, return_dict=False)
    assert loss == raw.loss
    assert torch.equal(logits, expected)
    assert torch.equal(model(PROMPTS, return_dict=False)[0], expected)

    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    attach(model, None).save_pretrained(tmp_path)
    assert torch.equal(model(PROMPTS).logits, raw.logits)
    assert not (tmp_path / FILE_NAME).exists()
    for i, twin in enumerate(twins):
        assert torch.equal(twin(PROMPTS).logits, expected)
        twin.bfloat16().save_pretrained(tmp_path / str(i))
        assert torch.equal(
            oc.load(tmp_path / str(i) / FILE_NAME)(raw.logits), calibrator(raw.logits)
        )


def test_labels_that_stand_alone_stay_logits(calibrator):
    model = classifier(num_labels=3, problem_type="multi_label_classification")
    with pytest.raises(ValueError, match="multilabel=True"):
        attach(model, calibrator)
    x = 4 * torch.randn(300, 3)
    fitted = oc.fit(x, (x / 3).sigmoid().bernoulli(), multilabel=True)
    expected = fitted(model(PROMPTS).logits)
    assert torch.equal(attach(model, fitted)(PROMPTS).logits, expected)


def test_a_model_without_logits_is_refused(calibrator):
    with pytest.raises(TypeError, match="Load the model with its head"):
        attach(classifier().distilbert, calibrator)(PROMPTS)


def test_no_upload_leaves_the_calibrator_behind(calibrator, tmp_path, monkeypatch):
    model, calls = attach(classifier(), calibrator), []
    monkeypatch.setattr(type(model), "save_pretrained", lambda *args, **_: calls.append(args))
    with pytest.raises(ValueError, match=r"model\.push_to_hub\(\)"):
        model.save_pretrained(tmp_path, push_to_hub=True)
    assert not calls


def test_a_removed_calibrator_leaves_the_folder(calibrator, tmp_path):
    model = attach(classifier(), calibrator)
    model.save_pretrained(tmp_path)
    assert (tmp_path / FILE_NAME).exists()
    attach(model, None).save_pretrained(tmp_path)
    assert not (tmp_path / FILE_NAME).exists()


@torch.no_grad()
def test_batches_gives_an_encoder_decoder_its_targets():
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    model, batch = (
        transformers.T5ForConditionalGeneration(config).eval(),
        {"input_ids": PROMPTS, "labels": PROMPTS[:, :2] + 1},
    )
    ((logits, labels),) = oc.batches(model, [batch])
    assert torch.equal(logits, model(**batch).logits) and labels is batch["labels"]
    with pytest.raises(ValueError, match="Leave out next_token"):
        next(oc.batches(model, [batch], next_token=True))
