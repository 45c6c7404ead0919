"""Two sweeps' records -> what changed."""

from argparse import Namespace

from fuselab import config, console, provenance
from fuselab.analysis import comparison
from fuselab.folder import SweepFolder


def main(arguments: Namespace) -> int:
    threshold = config.load(arguments.overrides).threshold
    old, new = SweepFolder(arguments.old).read(), SweepFolder(arguments.new).read()
    found = comparison.compare(old, new, threshold)
    print(console.of_comparison(found, list(provenance.differences(old.manifest, new.manifest).values()), threshold))
    return 1 if any(change.regression for change in found.rows) else 0
