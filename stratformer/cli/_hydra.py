"""The arguments of a command that Hydra configures."""

import argparse


def hydra_parser(name: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    """Its `parse_intermixed_args` gives `overrides`, `multirun` and `config_dir`."""
    parser = argparse.ArgumentParser(
        f"stratformer {name}", None, description, epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings to change")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each value of KEY=A,B in OUT/0, OUT/1, ...")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of your own config groups and modules")
    return parser
