"""`fuselab ui`: serves MLflow's web interface, and prints a link to the table of its runs."""

from argparse import Namespace
from contextlib import suppress

from fuselab.report import links
from fuselab.report.notation import counted
from fuselab.spec import config
from fuselab.spec.errors import UsageError
from fuselab.text import printable
from fuselab.tracking import contents, server, store, view

ADVICE = 'Click "Override saved view" there once, or MLflow forgets the columns when you go back or reload.'
WHERE_RUNS_ARE = "If you expected some, start it in the folder where you ran fuselab, or give that run's tracking.uri=."


def _describe(tracking: config.Tracking) -> None:
    """Prints which store this is, and how many runs it has."""
    found = contents.of(tracking)
    name = printable(found.store)
    is_cut_short = found.runs > contents.MOST_COUNTED
    runs = f"over {contents.MOST_COUNTED:,} runs" if is_cut_short else counted(found.runs, "run")
    if found.is_new:
        print(f"There was no store at {name}. A new one is there now, with {runs}.", flush=True)
    else:
        print(f"The store {name} has {runs} in the experiment '{printable(tracking.experiment)}'.", flush=True)
    if not found.runs:
        print(WHERE_RUNS_ARE, flush=True)


def _redirect_reports(tracking: config.Tracking) -> None:
    """Makes the reports of the store's sweeps, and those of later ones, link to the port that it is served on."""
    address = store.note_port(tracking)
    redirected = 0
    for folder in contents.linked_folders(tracking):
        try:
            redirected += links.redirect(folder, address)
        except (OSError, UsageError) as error:
            print(printable(f"The report in {folder.path} still links to another port: {error}"))
    if redirected:
        print(f"The links in {counted(redirected, 'sweep folder')} now lead to {address}.")


def _announce(tracking: config.Tracking) -> None:
    print(f"\nMLflow's runs are at\n{view.link(tracking)}\n\n{ADVICE}\n", flush=True)


def main(arguments: Namespace) -> int:
    tracking = config.load(arguments.overrides).tracking
    if store.is_server(tracking):  # it has an interface of its own
        _describe(tracking)
        _announce(tracking)
        return 0
    server.require_servable(tracking)
    _describe(tracking)
    with suppress(KeyboardInterrupt), server.serving(tracking) as wait:  # Ctrl-C is the ordinary way to stop it
        _redirect_reports(tracking)
        _announce(tracking)
        wait()
    return 0
