"""Train a 64-128-10 network on scikit-learn's handwritten digits."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import tensorad as ta
import tensorad.nn.functional as F
from tensorad import nn, optim


def train(epochs, seed):
    """Return the mean training loss and the test accuracy after each epoch."""
    images, labels = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(
        images / 16, labels, test_size=0.2, stratify=labels, random_state=seed
    )
    loader = ta.data.DataLoader((x_train, y_train), batch_size=32, shuffle=True)

    ta.random.seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    opt = optim.Adam(model.parameters(), lr=1e-3)

    @ta.compile
    def step(x, y):
        opt.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        return loss

    losses, accuracies = [], []
    for _ in (bar := trange(epochs, desc=f"training on {ta.current_device()}", unit="epoch")):
        losses.append(sum(step(x, y).item() * len(y) for x, y in loader) / len(y_train))
        with ta.no_grad():
            accuracies.append((model(x_test).argmax(axis=1) == y_test).mean().item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}")
    print(f"steps: {step.stats.recordings} recorded, {step.stats.replays} replayed")
    return losses, accuracies


def plot(losses, accuracies, path):
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = range(1, len(losses) + 1)
    left.semilogy(epochs, losses, marker=".")
    left.set(xlabel="epoch", ylabel="training loss")
    right.plot(epochs, [100 * accuracy for accuracy in accuracies], marker=".")
    right.set(xlabel="epoch", ylabel="test accuracy (%)")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto (the default)")
    parser.add_argument("--epochs", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="for the split, weights and order")
    parser.add_argument(
        "--plot", type=Path, default="learning_curve.png", help="default: %(default)s"
    )
    args = parser.parse_args()
    if args.epochs < 1 or args.seed < 0:
        parser.error("--epochs must be at least 1, and --seed at least 0")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")
    try:
        device = ta.device(args.device)
    except ta.DeviceError as error:
        parser.error(str(error))

    with device:
        losses, accuracies = train(args.epochs, args.seed)
    plot(losses, accuracies, args.plot)
    print(f"learning curve: {args.plot}")
    print(f"test accuracy: {accuracies[-1]:.1%}")


if __name__ == "__main__":
    main()
