"""An MLflow run's description, which fuselab shares with the notes that people write there."""

from collections.abc import Mapping

DESCRIPTION = "mlflow.note.content"
OWN_PART = "mlflow.fuselab.description"  # what fuselab last had to say there
LONGEST = 8000  # MLflow's limit on a tag


def _merged(own: str, shown: str, last_own: str) -> str:
    if not shown:
        return own
    if last_own:  # if someone has removed or rewritten it, the description is theirs
        return shown.replace(last_own, own, 1).strip()
    return shown if own in shown else f"{own}\n\n{shown}"


def tags_for(own: str, old_tags: Mapping[str, str]) -> dict[str, str]:
    """Gives the tags that put fuselab's text in place of its earlier one, and keep all that people wrote.

    A tag that is empty is to be removed.
    """
    shown = old_tags.get(DESCRIPTION, "")
    merged = _merged(own, shown, old_tags.get(OWN_PART, ""))
    return {DESCRIPTION: merged if len(merged) <= LONGEST else shown, OWN_PART: own}
