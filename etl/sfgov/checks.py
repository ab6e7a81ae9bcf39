"""A dataset's checks. A batch can never be removed, so they also run before one is added."""

import etl
from etl.sfgov.batches import TextRows
from etl.sfgov.columns import Schema
from etl.sfgov.settings import Dataset
from etl.stage import Check, not_null, quarantined_at_most, unique, vet


def require_good_batch(
    task: etl.Task, text: TextRows, schema: Schema, dataset: Dataset, held: int = 0
) -> None:
    """Raise EtlError unless these rows may become a batch. The table has `held` rows already."""
    # The share is of the whole table: two bad rows among three changes should not stop millions.
    share = min(dataset.max_quarantined * max(held / max(text.rows, 1), 1), 1)
    checks = [check for check in _declared(dataset) if check.action != "warn"]
    if schema.key:
        version = unique(*schema.key, *filter(None, [schema.updated]))
        checks = [not_null(*schema.key).quarantine(), *checks, version.warn()]
    vet(task, text.typed(schema, dataset), checks=[*checks, quarantined_at_most(share)])


def on_load(dataset: Dataset) -> list[Check]:
    """Return the checks for the typed table.

    A check that would fail quarantines instead. It must be newer than the rows that break it, and
    their batch can no longer be refused.
    """
    checks = [
        check.quarantine() if check.action == "fail" and dataset.key != () else check
        for check in _declared(dataset)
    ]
    # A load applies the first limit to each batch, which the fetch has checked already. It applies
    # the second to the whole table, so that a mistyped check does not empty it.
    return [*checks, quarantined_at_most(1), quarantined_at_most(dataset.max_quarantined)]


def _declared(dataset: Dataset) -> list[Check]:
    """Return the checks from the settings. A check on single rows quarantines by default."""
    checks = []
    for setting in dataset.checks:
        # One bad row on a portal that is not ours should not stop the table.
        check = setting.check()
        is_row_check, has_action = bool(check.broken), "action" in setting.model_fields_set
        checks.append(check.quarantine() if is_row_check and not has_action else check)
    return checks
