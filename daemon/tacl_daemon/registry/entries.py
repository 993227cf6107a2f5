"""What MLflow is told about a version: its metrics, its parameters, and its lineage as tags."""

import json
import re
from typing import NamedTuple

from tacl.sources import patterns
from tacl.store import ModelStore
from tacl.store.records import Candidate, CandidateRejection, Promotion, Version

# The tags by which tacl finds its own versions and runs again.
VERSION_TAG, UPDATE_TAG, CANDIDATE_TAG = "tacl_version", "tacl_update", "tacl_candidate"
# MLflow's limits.
LONGEST_NAME, LONGEST_VALUE = 250, 5000


class RegistryEntry(NamedTuple):
    metrics: dict[str, float]
    params: dict[str, str]
    tags: dict[str, str]


def entry_of(store: ModelStore, version: Version, team: str | None) -> RegistryEntry:
    metrics = dict(version.metrics)
    energy = {"tacl_measured_joules": version.energy.measured_j, "tacl_estimated_joules": version.energy.estimated_j}
    metrics |= {name: joules for name, joules in energy.items() if joules}
    if version.scores:
        metrics["tacl_gate_score"] = version.scores[0]
    provenance = version.provenance
    recipe = provenance.recipe if provenance else None
    params: dict[str, object] = dict(recipe.params) if recipe else {}
    tags: dict[str, object] = {
        VERSION_TAG: version.version,
        UPDATE_TAG: version.update,
        CANDIDATE_TAG: isinstance(version, Candidate) or None,
        "tacl_promoted_by": version.by,
        "tacl_model": store.name,
        "tacl_team": team,
        "tacl_parent": version.parent,
        "tacl_started_from": version.base,
        "tacl_new_rows": version.data and version.data.amount.rows,
    }
    tags |= {f"tacl_upstream_{name}": number for name, number in version.upstream.items()}
    if provenance and recipe:
        tags |= {
            "tacl_command": recipe.command,
            "tacl_epochs": recipe.epochs,
            "tacl_recipe": recipe.id,
            "tacl_hardware": ", ".join(dict.fromkeys(leg.hardware for leg in provenance.legs)),
            "tacl_excluded": ", ".join(map(patterns.shown, provenance.excluded)) or None,
            "mlflow.source.git.commit": recipe.commit,
            "tacl_uncommitted": recipe.uncommitted or None,
        }
    for source, extent in version.extents.items():
        tags |= {f"tacl_{source}_rows": extent.rows, f"tacl_{source}_table_version": extent.version}
        tags[f"tacl_{source}_digest"] = extent.digest or None
    return RegistryEntry(
        dict(zip(_allowed_names(metrics), metrics.values(), strict=True)),
        dict(zip(_allowed_names(params), map(_text, params.values()), strict=True)),
        {name: _text(value) for name, value in tags.items() if value is not None},
    )


def decision_tags(decision: Promotion | CandidateRejection) -> dict[str, str]:
    key = "tacl_promoted" if isinstance(decision, Promotion) else "tacl_rejected"
    return {f"{key}_by": _text(decision.by)} | ({f"{key}_for": _text(decision.reason)} if decision.reason else {})


def _allowed_names(values: dict[str, float] | dict[str, object]) -> list[str]:
    """MLflow refuses a whole batch for one name such as "ndcg@10", or one that is not a tidy relative path."""
    names: dict[str, None] = {}
    for name in values:
        parts = (re.sub(r"[^\w. -]|^\.+|^$", "_", part) for part in name[: LONGEST_NAME - 10].split("/"))
        allowed = "/".join(parts)[: LONGEST_NAME - 10].rstrip("/")
        names[f"{allowed}_{len(names)}" if allowed in names else allowed] = None
    return list(names)


def _text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:LONGEST_VALUE]
