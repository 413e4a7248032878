import copy
import gc
import math
import pickle
import tempfile
import threading
import weakref
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers

import order_calib as oc
from order_calib.integrations.transformers import FILE_NAME, LogitsProcessor, attach, load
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
    with tempfile.TemporaryDirectory() as folder:  # every release of transformers reads this
        Path(folder, "vocab.txt").write_text("\n".join(WORDS))
        return transformers.DistilBertTokenizer.from_pretrained(folder)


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


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("banned", [(), (0, 3, 6)])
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
    monkeypatch.setattr(
        type(classifier()), "save_pretrained", lambda *args, **_: calls.append(args)
    )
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


def with_lora(model):
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()


def assert_calibrated(model, raw, calibrator):
    """Each way to call `model` gives the calibrator's results for the logits of `raw`."""
    expected = calibrator(raw(PROMPTS).logits).log_softmax(-1)
    for logits in (model(PROMPTS).logits, model.forward(PROMPTS).logits):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(generate(model).scores[0], expected[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("parts", [["wrapper"], ["base"], ["base", "wrapper"], ["wrapper", "base"]])
def test_a_peft_model_is_calibrated_once(calibrator, parts):
    model = with_lora(language_model())
    raw = copy.deepcopy(model)
    for part in parts:
        attach(model if part == "wrapper" else model.get_base_model(), calibrator)
    assert_calibrated(model, raw, calibrator)
    assert_calibrated(model.merge_and_unload(), raw, calibrator)


@pytest.mark.parametrize("lora", [False, True])
def test_load_brings_the_calibrator(calibrator, tmp_path, lora):
    language_model().save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = with_lora(model) if lora else model
    raw = copy.deepcopy(model)
    attach(model, calibrator).save_pretrained(tmp_path / "saved" / "inner")
    kinds = [transformers.AutoModelForCausalLM, *[peft.AutoPeftModelForCausalLM] * lora]
    for kind in kinds:
        assert_calibrated(load(kind, tmp_path / "saved" / "inner"), raw, calibrator)
    if not lora:
        assert_calibrated(load(kinds[0], tmp_path / "saved", subfolder="inner"), raw, calibrator)
    with pytest.raises(OSError, match=FILE_NAME):
        load(kinds[0], tmp_path / "base")


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora, torch.nn.DataParallel])
def test_batches_sees_raw_logits(calibrator, wrap):
    base = language_model()
    model = wrap(base)
    raw = model(PROMPTS).logits
    attach(base, calibrator)
    for logits, _ in oc.batches(model, [PROMPTS], next_token=True):
        assert torch.equal(logits, raw[:, :-1])
        assert torch.equal(model(PROMPTS).logits, calibrator(raw).log_softmax(-1))


def test_generate_leaves_other_threads_and_models_calibrated(calibrator):
    model, other, seen = attach(language_model(), calibrator), language_model(), []
    expected = attach(other, calibrator)(PROMPTS).logits

    def meanwhile(tokens, scores):
        thread = threading.Thread(target=lambda: seen.append(model(PROMPTS).logits))
        thread.start()
        thread.join()
        seen.append(other(PROMPTS).logits)
        return scores

    generate(model, meanwhile)
    torch.testing.assert_close(seen, [expected] * 2 * STEPS)


@pytest.mark.parametrize("method", ["auto", "diag"])
def test_a_penalty_picks_the_same_greedy_tokens(calibrator, method):
    if method == "diag":
        calibrator = oc.fit(*miscalibrated(400, len(WORDS)), method=method, guard=False)
    model = attach(language_model(), calibrator)
    raw, out = (generate(m, repetition_penalty=1.5) for m in (language_model(), model))
    assert torch.equal(out.sequences, raw.sequences)
    expected = calibrator(torch.stack(raw.scores)).log_softmax(-1)
    torch.testing.assert_close(torch.stack(out.scores), expected, atol=1e-4, rtol=0)

    model.generation_config.num_beams = 3
    beams = generate(model, length_penalty=0.0)
    steps = calibrated_steps(calibrator, beams.sequences)
    sums = steps.gather(-1, beams.sequences[:, -STEPS:, None]).sum((1, 2))
    torch.testing.assert_close(beams.sequences_scores, sums, atol=1e-4, rtol=0)


def test_a_processor_replaces_the_attached_calibrator(calibrator):
    processor = LogitsProcessor(oc.fit(*miscalibrated(100, len(WORDS)), method="temperature"))
    out = generate(attach(language_model(), calibrator), processor)
    torch.testing.assert_close(out.scores, generate(language_model(), processor).scores)


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora])
def test_generate_takes_its_arguments_by_position(calibrator, wrap):
    model = attach(wrap(language_model()), calibrator)
    config = transformers.GenerationConfig(
        max_new_tokens=STEPS, return_dict_in_generate=True, output_scores=True
    )
    ban = transformers.SuppressTokensLogitsProcessor([5, 6])
    for processors in ([], [ban]):
        out = model.generate(PROMPTS, config, transformers.LogitsProcessorList(processors))
        torch.testing.assert_close(out.scores, generate(model, *processors).scores)
        torch.testing.assert_close(out.scores[0].logsumexp(1), torch.zeros(2))


def test_load_hands_on_what_it_learned_of_the_weights(calibrator, tmp_path):
    attach(language_model(), calibrator).save_pretrained(tmp_path)
    model, info = load(transformers.AutoModelForCausalLM, tmp_path, output_loading_info=True)
    assert not info["missing_keys"]
    assert_calibrated(model, language_model(), calibrator)


@pytest.mark.parametrize("labels", [None, PROMPTS])
def test_logits_are_found_behind_any_number_of_losses(calibrator, labels):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    config = transformers.MixtralConfig(vocab_size=len(WORDS), use_cache=False, **sizes, **heads)
    model = attach(transformers.MixtralForCausalLM(config).eval(), calibrator)
    options = {"labels": labels, "output_router_logits": True}
    expected = model(PROMPTS, **options)
    torch.testing.assert_close(model(PROMPTS, **options, return_dict=False), expected.to_tuple())


def test_zero_shot_labels_stay():
    model = classifier(num_labels=3)
    model.config.label2id = {"neutral": 0, "ENTAILMENT": 1, "contradiction": 2}
    fitted, raw = oc.fit(*miscalibrated(400, 3)), model(PROMPTS).logits
    classify = transformers.pipeline(
        "zero-shot-classification", model, tokenizer=tokenizer(), device=-1
    )
    question = {"candidate_labels": list("abcdefg"), "hypothesis_template": "{}"}
    before = classify(["a c b", "g", "d d e"], **question)
    attach(model, fitted)
    assert classify(["a c b", "g", "d d e"], **question) == before
    torch.testing.assert_close(model(PROMPTS).logits.softmax(1), fitted.predict_proba(raw))


def test_both_ends_of_an_answer_are_calibrated_at_any_length():
    config = classifier(num_labels=2, max_position_embeddings=16).config
    model = transformers.DistilBertForQuestionAnswering(config).eval()
    loader = []
    for length in (7, 9):
        tokens, ends = torch.randint(len(WORDS), (60, length)), torch.randint(length, (2, 60))
        loader.append({"input_ids": tokens, "start_positions": ends[0], "end_positions": ends[1]})
    fitted = oc.fit(oc.batches(model, loader), method="temperature")
    raw, temperature = model(PROMPTS), fitted.report.temperature
    expected = tuple((logits / temperature).log_softmax(1) for logits in raw.to_tuple())
    assert temperature > 2
    out = attach(model, fitted)(PROMPTS)
    torch.testing.assert_close((out.start_logits, out.end_logits), expected)
    torch.testing.assert_close(model(PROMPTS, return_dict=False), expected)


@torch.no_grad()
def test_labels_that_are_the_inputs():
    model, labels = language_model(), PROMPTS.masked_fill(PROMPTS == 8, -100)
    batch = {"input_ids": PROMPTS, "labels": labels}
    ((logits, shifted),) = oc.batches(model, [batch])
    loss = torch.nn.functional.cross_entropy(logits.mT, shifted)
    torch.testing.assert_close(loss, model(**batch).loss)

    masked = transformers.DistilBertForMaskedLM(classifier().config)
    for other, given in [(masked, batch), (model, batch | {"labels": PROMPTS + 1})]:
        assert next(oc.batches(other, [given]))[1] is given["labels"]
    unknown = torch.nn.Embedding(len(WORDS), len(WORDS))
    with pytest.raises(ValueError, match="pass next_token=True"):
        next(oc.batches(unknown, [(PROMPTS, labels)]))
    assert next(oc.batches(unknown, [(PROMPTS, labels)], next_token=False))[1] is labels


@torch.no_grad()
def test_the_logits_of_segformer_get_the_size_of_its_labels():
    sizes = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(num_labels=3, initializer_range=0.3, **sizes)
    model = transformers.SegformerForSemanticSegmentation(config).eval()
    batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(3, (2, 32, 32))}
    ((logits, labels),) = oc.batches(model, [batch])
    loss = torch.nn.functional.cross_entropy(logits, labels)
    torch.testing.assert_close(loss, model(**batch).loss)
    fitted, raw = oc.fit(logits, labels, dim=1, method="temperature"), model(**batch).logits
    assert torch.equal(attach(model, fitted)(**batch).logits, fitted(raw).log_softmax(1))


def test_a_model_with_offloaded_weights(calibrator, tmp_path):
    model = accelerate.disk_offload(language_model(), tmp_path, execution_device="cpu")
    assert next(model.parameters()).is_meta
    ((logits, _),) = oc.batches(model, [PROMPTS], next_token=True)
    assert torch.equal(logits, language_model()(PROMPTS).logits[:, :-1])
    assert_calibrated(attach(model, calibrator), language_model(), calibrator)
    accelerate.hooks.remove_hook_from_module(model)  # which puts the first forward back
    torch.testing.assert_close(model(PROMPTS).logits.logsumexp(-1), torch.zeros(2, 3))


def test_a_deleted_model_is_freed_at_once(calibrator):
    model = attach(language_model(), calibrator)
    generate(model)
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("attach_first", [False, True])
def test_an_attached_model_compiles(calibrator, attach_first):
    model = classifier()
    expected = calibrator(model(PROMPTS).logits).log_softmax(1)
    model = attach(model, calibrator) if attach_first else model
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled = compiled if attach_first else attach(compiled, calibrator)
    torch.testing.assert_close(compiled(PROMPTS).logits, expected)
    ((logits, _),) = oc.batches(compiled, [(PROMPTS, torch.tensor([0, 1]))])
    torch.testing.assert_close(logits, classifier()(PROMPTS).logits)
    torch.testing.assert_close(compiled(PROMPTS).logits, expected)
