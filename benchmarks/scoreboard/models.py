"""Real models, plain and under the check. Needs transformers, and downloads the weights.

To look at one: python benchmarks/scoreboard/models.py 'distilgpt2 sampling' bfloat16
"""

import copy
import sys
import time

import torch
import transformers
from torch.utils._pytree import tree_leaves

import ulprit

TEXT = "A tool that accuses a kernel is worthless after one false accusation, and so is one that passes everything."


def load(kind, name, dtype):
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype)


def tokens(name):
    return dict(
        transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt", return_token_type_ids=False)
    )


def images(batch, dtype):
    """Smooth fields with noise, since natural images are far from white."""
    coarse = torch.nn.functional.interpolate(torch.randn(batch, 3, 7, 7), size=224, mode="bicubic")
    return (coarse + 0.1 * torch.randn_like(coarse)).to(dtype)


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
    inputs = {"pixel_values": images(2, dtype), "labels": torch.tensor([3, 7])}
    model = load("AutoModelForImageClassification", "microsoft/resnet-50", dtype)
    return model, lambda model: step(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), **inputs)


def whisper_inputs(dtype):
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(sound(3).numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    return {"input_features": features.to(dtype), "decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363]])}


class CharacterModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(128, 64), torch.nn.Linear(128, 128)
        self.lstm, self.gru = torch.nn.LSTM(64, 128, 2, batch_first=True), torch.nn.GRU(128, 128, batch_first=True)

    def forward(self, text):
        return self.head(self.gru(self.lstm(self.table(text))[0])[0])


def recurrent_training(dtype):
    text = torch.tensor([list(TEXT.encode()), list(TEXT.upper().encode())])

    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
            optimizer.step()
        return list(model.parameters())

    return CharacterModel().to(dtype), train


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
        "AutoModelForCTC", "facebook/wav2vec2-base-960h", lambda dtype: {"input_values": sound(1)[None].to(dtype)}
    ),
    "LSTM and GRU from scratch, 3 Adam steps": recurrent_training,
}


def run(name, dtype):
    """The report, whether the results kept every bit, the check's cost as a ratio, and the plain program."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, work = WORKLOADS[name](dtype)

    def timed(own_model):
        torch.manual_seed(1)
        start = time.perf_counter()
        return tree_leaves(work(own_model)), time.perf_counter() - start

    plain, plain_seconds = timed(copy.deepcopy(model))
    another = copy.deepcopy(model)
    with ulprit.check(quiet=True) as report:
        checked, checked_seconds = timed(another)
    same_bits = all(torch.equal(one, other) for one, other in zip(plain, checked, strict=True))
    return report, same_bits, checked_seconds / plain_seconds, lambda: timed(model)


if __name__ == "__main__":
    report, same_bits, cost, _ = run(sys.argv[1], getattr(torch, sys.argv[2]))
    print(report, f"\nSame bits: {same_bits}. Checked time over plain time: {cost:.0f}.")
