"""Real models, plain and under the check. Needs transformers, and downloads the weights.

In benchmarks/, `python -m scoreboard.models 'distilgpt2 sampling' bfloat16` prints that workload's cells of the
scoreboard as JSON, and ulprit's summary on standard error. SIMULATED_GPU names one to run it on.
"""

import argparse
import copy
import hashlib
import json
import math
import sys
from functools import partial

import torch
import transformers
from torch.utils._pytree import tree_leaves

import ulprit
from scoreboard import real_faults, simulated_gpus, yardsticks

TEXT = "A tool that accuses a kernel is worthless after one false accusation, and so is one that passes everything."
DEVICE = "sim" if simulated_gpus.build_the_named_one() else "cpu"


def load(kind, name, dtype):
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype, use_kernels=False).to(DEVICE)


def tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(TEXT, return_tensors="pt", return_token_type_ids=False).to(DEVICE))


def images(batch, dtype):
    """Smooth fields with noise, since natural images are far from white."""
    coarse = torch.nn.functional.interpolate(torch.randn(batch, 3, 7, 7), size=224, mode="bicubic")
    return (coarse + 0.1 * torch.randn_like(coarse)).to(DEVICE, dtype)


def sound(seconds):
    time = torch.arange(int(16_000 * seconds)) / 16_000
    return torch.sin(2 * torch.pi * 220 * time * (1 + time)) * torch.sin(9 * time) + 0.05 * torch.randn_like(time)


def step(model, optimizer, **inputs):
    model.train()
    loss = model(**inputs).loss
    loss.backward()
    optimizer.step()
    return [loss, *model.parameters(), *model.buffers()]


def sampling(name):
    def prepare(dtype):
        inputs = tokens(name)
        options = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 4, "output_logits": True, "pad_token_id": 0}
        return load(
            "AutoModelForCausalLM", name, dtype
        ), lambda model: model.generate(**inputs, **options, return_dict_in_generate=True).logits

    return prepare


def text_training(kind, name):
    def prepare(dtype):
        inputs = tokens(name)
        return load(kind, name, dtype), lambda model: step(
            model, torch.optim.AdamW(model.parameters()), **inputs, labels=inputs["input_ids"]
        )

    return prepare


def inference(kind, name, make_inputs):
    def prepare(dtype):
        inputs = make_inputs(dtype)
        return load(kind, name, dtype), torch.inference_mode()(lambda model: model(**inputs)[0])

    return prepare


def resnet_training(dtype):
    inputs = {"pixel_values": images(2, dtype), "labels": torch.tensor([3, 7]).to(DEVICE)}
    model = load("AutoModelForImageClassification", "microsoft/resnet-50", dtype)
    return model, lambda model: step(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), **inputs)


def whisper_inputs(dtype):
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(sound(3).numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    prompt = torch.tensor([[50258, 50259, 50359, 50363]])
    return {"input_features": features.to(DEVICE, dtype), "decoder_input_ids": prompt.to(DEVICE)}


class CharacterModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(128, 64), torch.nn.Linear(128, 128)
        self.lstm, self.gru = torch.nn.LSTM(64, 128, 2, batch_first=True), torch.nn.GRU(128, 128, batch_first=True)

    def forward(self, text):
        return self.head(self.gru(self.lstm(self.table(text))[0])[0])


def recurrent_training(dtype):
    text = torch.tensor([list(TEXT.encode()), list(TEXT.upper().encode())]).to(DEVICE)

    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
            optimizer.step()
        return list(model.parameters())

    return CharacterModel().to(DEVICE, dtype), train


WORKLOADS = {
    "distilgpt2 sampling": sampling("distilbert/distilgpt2"),
    "distilgpt2 AdamW step": text_training("AutoModelForCausalLM", "distilbert/distilgpt2"),
    "resnet-50 inference": inference(
        "AutoModelForImageClassification", "microsoft/resnet-50", lambda dtype: {"pixel_values": images(2, dtype)}
    ),
    "resnet-50 SGD step": resnet_training,
    "SmolLM2-135M-Instruct sampling": sampling("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "t5-small AdamW step": text_training("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
    "distilbert inference": inference(
        "AutoModelForMaskedLM",
        "distilbert/distilbert-base-uncased",
        lambda _: tokens("distilbert/distilbert-base-uncased"),
    ),
    "dinov2-small inference": inference(
        "AutoModel", "facebook/dinov2-small", lambda dtype: {"pixel_values": images(1, dtype)}
    ),
    "whisper-tiny inference": inference("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", whisper_inputs),
    "wav2vec2-base inference": inference(
        "AutoModelForCTC",
        "facebook/wav2vec2-base-960h",
        lambda dtype: {"input_values": sound(1)[None].to(DEVICE, dtype)},
    ),
    "LSTM and GRU from scratch, 3 Adam steps": recurrent_training,
}


def seeded_run(work, model):
    """The results and the random stream after them."""
    torch.manual_seed(1)
    results = tree_leaves(work(model))
    return [*results, torch.get_rng_state()]


def fingerprints(tensors):
    """Of the bits, since `torch.equal` takes −0 for 0 and no NaN for itself."""
    return [
        hashlib.sha1(each.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()).digest() for each in tensors
    ]


def truth_of(finding):
    return simulated_gpus.shortcut_named_by(finding) or ("real" if real_faults.is_known(finding) else "**false alarm**")


def describe(findings):
    accusations = [each for each in findings if each.verdict != "unchecked"]
    labels = {f"{truth_of(each)}: `{each.op.split('.')[1]}` {each.verdict}" for each in accusations}
    return ", ".join(sorted(labels)) or "none"


def measure(name, dtype):
    """The report, and the workload's cells of the scoreboard."""
    torch.manual_seed(0)
    model, work = WORKLOADS[name](dtype)

    accused = yardsticks.alarms(partial(seeded_run, work, copy.deepcopy(model))) if DEVICE == "cpu" else {}
    results = seeded_run(work, copy.deepcopy(model))
    plain = fingerprints(results)
    del results
    model = copy.deepcopy(model)  # again a copy: loaded weights may be misaligned, and that alone changes MKL's bits
    with ulprit.check("full", quiet=True, diagnose=0) as report:
        results = seeded_run(work, model)
    return report, [
        f"{report.coverage.checked + report.coverage.unchecked:,}",
        f"{math.floor(10 * report.coverage.percent) / 10:g}%",
        describe(report.findings),
        "yes" if fingerprints(results) == plain else "no",
        *map(len, accused.values()),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("dtype", choices=["float32", "bfloat16", "float16"])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report, cells = measure(options.name, getattr(torch, options.dtype))
    print(report, file=sys.stderr)
    print(json.dumps(cells))


if __name__ == "__main__":
    main()
