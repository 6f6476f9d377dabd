"""Classify Fashion-MNIST with an MLP or a two-layer CNN. Ctrl-C stops it; --resume goes on.

Under `mpiexec -n 2`, each process takes half of every batch.
"""

import argparse
import signal
import sys
import threading
from pathlib import Path

import fashion_data
from matplotlib.figure import Figure
from tqdm import tqdm

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import distributed, nn, optim


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(),
        nn.Linear(128, 10),
    )  # fmt: skip


def cnn():
    # Pooling comes before the norm and the ReLU, which then have a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU(),
        nn.Flatten(), nn.Linear(32 * 7 * 7, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(),
        nn.Dropout(0.2), nn.Linear(128, 10),
    )  # fmt: skip


MODELS = {"mlp": mlp, "cnn": cnn}


def train(args, training_set, test_set, saved):
    """Train on from the checkpoint `saved`, if any. Return each step's loss, each epoch's score."""
    ta.random.seed(args.seed)
    model = MODELS[args.model]()
    rank, ranks = distributed.rank(), distributed.world_size()
    parallel = distributed.DistributedDataParallel(model)
    loader = ta.data.DataLoader(training_set, max(128 // ranks, 2), shuffle=True, shard=True)
    own_tests = ta.data.DataLoader(tuple(part[rank::ranks] for part in test_set), batch_size=200)
    opt = optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.1)
    steps = args.epochs * len(loader)
    # The rate rises for a fifth of the run, and then falls to zero.
    schedule = optim.lr_scheduler.LambdaLR(
        opt, lambda step: min((step + 1) / (0.2 * steps), (steps - step) / (0.8 * steps))
    )
    parts = {"model": model, "optimizer": opt, "schedule": schedule, "loader": loader}
    losses, accuracies = [], []
    if saved:
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        ta.random.set_state(saved["random"])
        losses, accuracies = saved["history"]

    def save():
        states = {name: part.state_dict() for name, part in parts.items()}
        rest = {"random": ta.random.get_state(), "history": (losses, accuracies)}
        if rank == 0:
            ta.save(states | rest, args.checkpoint)

    def logits(images):
        return parallel(images.astype(ta.float32) / 128 - 0.5)

    @ta.compile
    def step(images, labels):
        opt.zero_grad()
        loss = F.cross_entropy(logits(images), labels)
        loss.backward()
        opt.step()
        schedule.step()
        return distributed.all_reduce(loss, "mean")

    @ta.compile
    @ta.no_grad()
    def hits(images, labels):
        return (logits(images).argmax(axis=1) == labels).sum()

    stop = threading.Event()  # Ctrl-C waits for the step to end, where the state is whole
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    title = f"training on {ta.current_device()}" + f" in {ranks} processes" * (ranks > 1)
    bar = tqdm(desc=title, total=steps, initial=len(losses), disable=rank > 0)
    while len(accuracies) < args.epochs:
        model.train()
        for images, labels in loader:
            losses.append(step(images, labels).item())
            bar.update()
            if distributed.all_reduce(ta.tensor(stop.is_set(), device="cpu"), "max"):
                save()
                bar.close()
                sys.exit(1 if rank else f"stopped after step {len(losses)}; add --resume to go on")
        model.eval()
        correct = distributed.all_reduce(sum(hits(*batch) for batch in own_tests))
        accuracies.append(correct.item() / len(test_set[1]))
        bar.set_postfix(epoch=len(accuracies), accuracy=f"{accuracies[-1]:.1%}")
        save()
    bar.close()
    return losses, accuracies


def plot(losses, accuracies, path):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(losses, linewidth=0.5)
    left.set(xlabel="step", ylabel="training loss")
    right.plot(range(1, len(accuracies) + 1), [100 * value for value in accuracies], marker=".")
    right.set(xlabel="epoch", ylabel="test accuracy (%)")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="mlp", help="default: %(default)s")
    add("--device", default="auto", help="cpu, cuda, cuda:N or auto (the default)")
    add("--data", type=Path, help="a folder of IDX files; default: Debian's, or a download")
    add("--epochs", type=int, help="default: 6, or 2 with --quick")
    add("--seed", type=int, default=0, help="for the weights, the order and dropout")
    add("--quick", action="store_true", help="use only the first 2,000 images of each set")
    add("--resume", action="store_true", help="go on from the checkpoint")
    add("--checkpoint", type=Path, help="default: fashion_MODEL.safetensors")
    add("--plot", type=Path, help="default: fashion_MODEL.png")
    args = parser.parse_args()
    args.checkpoint = args.checkpoint or Path(f"fashion_{args.model}.safetensors")
    args.plot = args.plot or Path(f"fashion_{args.model}.png")
    if args.epochs is None:
        args.epochs = 2 if args.quick else 6
    if args.epochs < 1 or args.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    for path in (args.checkpoint, args.plot):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")

    try:
        if distributed.is_launched():
            distributed.init()
        with ta.device(args.device):
            saved = ta.load(args.checkpoint) if args.resume else None
            if args.resume and not (isinstance(saved, dict) and "history" in saved):
                parser.error(f"{args.checkpoint} is not a checkpoint of this program")
            count = 2000 if args.quick else None
            sets = [(x[:count], y[:count]) for x, y in fashion_data.load(args.data)]
            losses, accuracies = train(args, *sets, saved)
        if distributed.rank() > 0:
            return
        plot(losses, accuracies, args.plot)
    except (ta.DeviceError, fashion_data.DataError, ImportError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print(f"checkpoint: {args.checkpoint}\nlearning curve: {args.plot}")
    print(f"test accuracy: {accuracies[-1]:.2%}")


if __name__ == "__main__":
    main()
