"""The options that the scientific examples share."""

import argparse
from pathlib import Path

import tensorad as ta


def parser(description, plot, quick, seeded=True):
    """Return a parser of --device, --quick, --seed and --plot. `quick` says what that changes."""

    def device(name):
        try:
            return ta.device(name)
        except ta.DeviceError as error:
            raise argparse.ArgumentTypeError(error) from None

    def seed(text):
        if not text.isdigit():
            raise argparse.ArgumentTypeError(f"{text} is not a whole number, at least 0")
        return int(text)

    def picture(text):
        if not (path := Path(text)).parent.is_dir():
            raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
        if path.suffix not in (".png", ".pdf", ".svg"):
            raise argparse.ArgumentTypeError(f"{text} must end in .png, .pdf or .svg")
        return path

    options = argparse.ArgumentParser(description=description)
    add = options.add_argument
    add("--device", type=device, default="auto", help="cpu, cuda, cuda:N or auto (the default)")
    add("--quick", action="store_true", help=quick)
    if seeded:
        add("--seed", type=seed, default=0, help="for all that is random; default: %(default)s")
    add("--plot", type=picture, default=plot, help="default: %(default)s")
    return options
