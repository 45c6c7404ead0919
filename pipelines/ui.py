"""`fuselab ui`: serves MLflow's web interface, and prints a link to the table of its runs."""

from argparse import Namespace
from contextlib import suppress

from fuselab.spec import config
from fuselab.tracking import server

ADVICE = 'Click "Override saved view" there once, or MLflow forgets the columns when you go back or reload.'


def main(arguments: Namespace) -> int:
    tracking = config.load(arguments.overrides).tracking
    with suppress(KeyboardInterrupt):  # the ordinary way to stop it
        server.serve(tracking, lambda link: print(f"\nMLflow's runs are at\n{link}\n\n{ADVICE}\n", flush=True))
    return 0
