"""A dataset's checks. A batch is for ever, so those that can fail are run before it is added."""

import etl
from etl.sfgov.batches import TextRows
from etl.sfgov.columns import Plan
from etl.sfgov.settings import Dataset
from etl.stage import Check, not_null, quarantined_at_most, unique, vet


def require_good_batch(
    task: etl.Task, text: TextRows, plan: Plan, dataset: Dataset, held: int = 0
) -> None:
    """Raise EtlError unless `text` may become a batch. `held` rows are there already."""
    # Two bad rows among three changes are no reason to stop a table of millions.
    share = min(dataset.max_quarantined * max(held / max(text.rows, 1), 1), 1)
    checks = [check for check in _declared(dataset) if check.action != "warn"]
    if plan.key:
        version = unique(*plan.key, *filter(None, [plan.updated]))
        checks = [not_null(*plan.key).quarantine(), *checks, version.warn()]
    vet(task, text.typed(plan, dataset), checks=[*checks, quarantined_at_most(share)])


def on_load(dataset: Dataset) -> list[Check]:
    """A row check that is newer than its rows sets them aside, since they cannot be refused."""
    checks = [
        check.quarantine() if check.action == "fail" and dataset.key != () else check
        for check in _declared(dataset)
    ]
    # The first share limits each batch, which the fetch has judged already. The second is of the
    # whole table, so that a mistyped check does not empty it.
    return [*checks, quarantined_at_most(1), quarantined_at_most(dataset.max_quarantined)]


def _declared(dataset: Dataset) -> list[Check]:
    checks = []
    for setting in dataset.checks:
        # One bad row on a portal that is not ours should not stop the table.
        check = setting.check()
        is_default = check.broken and "action" not in setting.model_fields_set
        checks.append(check.quarantine() if is_default else check)
    return checks
