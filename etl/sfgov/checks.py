"""A dataset's checks. A batch is for ever, so those that can fail are run before it is added."""

import etl
from etl import duck
from etl.sfgov.batches import Text
from etl.sfgov.columns import Plan
from etl.sfgov.settings import Dataset
from etl.stage import Check, not_null, quarantined_at_most, satisfies, unique, vet

# A little under what the warehouses can index.
_LONGEST_KEY_BYTES = 1900


def admit(task: etl.Task, text: Text, plan: Plan, dataset: Dataset, held: int = 0) -> None:
    """Raise EtlError unless `text` may become a batch. `held` rows are there already."""
    # Two bad rows among three changes are no reason to stop a table of millions.
    share = min(dataset.max_quarantined * max(held / max(text.rows, 1), 1), 1)
    checks = [check for check in _declared(plan, dataset) if check.action != "warn"]
    if plan.key:
        checks.append(unique(*plan.key, *filter(None, [plan.updated])).warn())
    checks.append(quarantined_at_most(share))
    vet(task, text.typed(plan, dataset), checks=checks)


def on_load(plan: Plan, dataset: Dataset, *, rebuilds: bool) -> list[Check]:
    """A row check that is newer than its rows sets them aside, since they cannot be refused.

    On a rebuild the share is checked again, so that a mistyped check does not empty the table.
    """
    checks = [
        check.quarantine() if check.action == "fail" and plan.key else check
        for check in _declared(plan, dataset)
    ]
    return [*checks, quarantined_at_most(dataset.max_quarantined if rebuilds else 1)]


def _declared(plan: Plan, dataset: Dataset) -> list[Check]:
    checks = [not_null(*plan.key).quarantine()] if plan.key else []
    if texts := [duck.name(name) for name in plan.key if plan.columns[name].type == "VARCHAR"]:
        fits = f"strlen(concat({', '.join(texts)})) <= {_LONGEST_KEY_BYTES}"
        checks.append(satisfies(fits, "key_fits_an_index").quarantine())
    for setting in dataset.checks:
        # One bad row on a portal that is not ours should not stop the table.
        check = setting.check()
        is_default = check.broken and "action" not in setting.model_fields_set
        checks.append(check.quarantine() if is_default else check)
    return checks
