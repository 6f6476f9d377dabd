"""Train an LSTM or a small GPT to predict the next character of a text, and let it write."""

import argparse
import codecs
import math
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
from tqdm import trange

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim

BATCH = 32


class LSTM(nn.Module):
    def __init__(self, symbols, width, context):
        super().__init__()
        self.embedding = nn.Embedding(symbols, width // 2)
        self.lstm = nn.LSTM(width // 2, 2 * width, batch_first=True)
        self.head = nn.Linear(2 * width, symbols)

    def forward(self, codes):
        return self.head(self.lstm(self.embedding(codes))[0])


class GPT(nn.Module):
    def __init__(self, symbols, width, context):
        super().__init__()
        self.embedding = nn.Embedding(symbols, width)
        self.positions = nn.Parameter(ta.random.normal(size=(context, width), dtype=ta.float32))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            [nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(2)]
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))
        self.register_buffer("future", ta.triu(ta.ones((context, context), ta.bool), 1))

    def forward(self, codes):
        x = self.embedding(codes) + self.positions
        for block in self.blocks:
            x = block(x, self.future, is_causal=True)
        return self.head(x)


MODELS = {"lstm": LSTM, "gpt": GPT}


def read_text(path, encoding):
    """Return a file's text, or else the language reference that Python's `help` shows."""
    if path is None:
        from pydoc_data.topics import topics

        lines = "\n".join(dict.fromkeys(topics.values())).splitlines(keepends=True)
        return "".join(line for line in lines if not re.match(r" *[|+]", line))  # no tables
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data.startswith(codecs.BOM_UTF8):
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {encoding} at byte {error.start}; try --encoding"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters, so it is not {encoding}; try --encoding")
    return text


def normalized(text):
    """Spell each line end and each accented letter in one way."""
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text))


def loss_on(model, windows):
    logits = model(windows[:, :-1])
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), windows[:, 1:].reshape(-1))


def train(model, codes, context, steps):
    opt = optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = optim.lr_scheduler.OneCycleLR(opt, max_lr=0.01, total_steps=steps)

    @ta.compile
    def step():
        starts = ta.random.integers(len(codes) - context, size=(BATCH, 1))
        opt.zero_grad()
        loss = loss_on(model, codes[starts + ta.arange(context + 1)])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        return loss

    for _ in (bar := trange(steps, desc=f"training on {ta.current_device()}")):
        bar.set_postfix(loss=f"{step():.3f}", refresh=False)


@ta.no_grad()
def mean_loss(model, codes, context):
    windows = np.lib.stride_tricks.sliding_window_view(codes, context + 1)[::context]
    batches = ta.data.DataLoader(windows, BATCH)
    return sum(loss_on(model, batch).item() * len(batch) for batch in batches) / len(windows)


@ta.no_grad()
def sample(model, codes, context, length, temperature):
    """Return `codes` and `length` more."""

    @ta.compile
    def predict(window, last):
        logits = model(window[None])[0, last]
        return ta.random.categorical(logits / temperature) if temperature else logits.argmax()

    codes = list(codes)
    for _ in range(length):
        # One shape needs only one recording. Neither model looks ahead, at the padding.
        recent = codes[-context:]
        window = ta.tensor(recent + [0] * (context - len(recent)))
        codes.append(predict(window, ta.tensor(len(recent) - 1)).item())
    return codes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, nargs="?", help="a text file; default: Python's language reference")
    add("--encoding", default="utf-8", help="if there is no byte-order mark; default: %(default)s")
    add("--model", choices=MODELS, default="lstm", help="default: %(default)s")
    add("--device", default="auto", help="cpu, cuda, cuda:N or auto (the default)")
    add("--steps", type=int, help="default: 1000, or 60 with --quick")
    add("--seed", type=int, default=0, help="for the weights, the batches and the sample")
    add("--prompt", help="what the sample starts with; default: the text's first character")
    add("--length", type=int, default=400, help="of the sample; default: %(default)s")
    add("--temperature", type=float, default=0.7, help="0 takes the likeliest; default: 0.7")
    add("--quick", action="store_true", help="a tiny model, which takes seconds")
    args = parser.parse_args()
    width, context, steps = (32, 8, 60) if args.quick else (96, 48, 1000)
    steps = steps if args.steps is None else args.steps
    if steps < 1 or args.seed < 0 or args.length < 0 or not 0 <= args.temperature < math.inf:
        parser.error("--steps must be at least 1; --seed, --length and --temperature at least 0")
    try:
        device, text = ta.device(args.device), normalized(read_text(args.text, args.encoding))
    except (ta.DeviceError, OSError, LookupError, ValueError) as error:
        parser.error(str(error))
    if len(text) < (least := 10 * (context + 1)):
        parser.error(f"{args.text} has {len(text)} characters, but at least {least} are needed")
    alphabet = sorted(set(text))
    code_of = {character: code for code, character in enumerate(alphabet)}
    prompt = normalized(args.prompt or text[0])
    if unknown := sorted(set(prompt) - set(alphabet)):
        parser.error(f"--prompt has characters that the text lacks: {unknown}")

    codes, split = np.array([code_of[character] for character in text]), len(text) * 9 // 10
    ta.random.seed(args.seed)
    with device:
        model = MODELS[args.model](len(alphabet), width, context)
        train(model, ta.tensor(codes[:split]), context, steps)
        loss = mean_loss(model.eval(), codes[split:], context)
        written = sample(model, map(code_of.get, prompt), context, args.length, args.temperature)

    # A console may lack a character, or take one for a command.
    sys.stdout.reconfigure(errors="backslashreplace")
    shown = [ascii(c)[1:-1] if re.match("[\0-\b\v-\x1f\x7f-\x9f]", c) else c for c in alphabet]
    print("".join(shown[code] for code in written))
    print(f"\nheld-out loss: {loss:.3f} nats a character, of {len(alphabet)} characters")


if __name__ == "__main__":
    main()
