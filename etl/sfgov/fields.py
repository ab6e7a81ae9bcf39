"""Takes in the fields that a portal describes, and holds a dataset's settings against them."""

import etl
from etl.sfgov import batches, columns
from etl.sfgov.portal import UPDATED_AT, Description
from etl.sfgov.settings import Dataset
from etl.sfgov.state import FieldInfo, Shape


def with_portal_columns(shape: Shape, description: Description) -> Shape:
    shape = shape.model_copy(update={"declared_key": description.key}, deep=True)
    for field, portal_type in description.types.items():
        info, kind = shape.fields.setdefault(field, FieldInfo()), columns.kind_of(portal_type)
        first = info.declared_before or info.declared
        info.declared, info.declared_before = kind, None if first == kind else first
        info.label = description.labels.get(field, info.label)
    return shape


def require_usable_fields(
    name: str, dataset: Dataset, shape: Shape, description: Description
) -> None:
    if taken := sorted(batches.RESERVED & description.types.keys()):
        raise etl.EtlError(
            f"{name} has a field named {taken[0]}, which is a name that the loader needs "
            "for itself. Download the dataset and import it with --source, which renames it."
        )
    named = {"key": shape.key(dataset)} | {
        role: [field]
        for role in ("cursor", "updated", "window")
        if (field := getattr(dataset, role)) and field != UPDATED_AT
    }
    for role, fields in named.items():
        for field in fields:
            setting = f"sfgov.datasets.{name}.{role} names {field}"
            if field not in description.types:
                raise etl.EtlError(
                    f"{setting}, and the portal has only {', '.join(description.types)}."
                )
            if role in ("cursor", "window") and shape.fields[field].declared != "timestamp":
                raise etl.EtlError(f"{setting}, which does not hold dates on the portal.")
