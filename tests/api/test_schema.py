"""Schemathesis calls every operation as the OpenAPI description allows, and as it does not.

For a longer run, set API_EXAMPLES to a few hundred, and API_SEED.
"""

import os

import hypothesis
import pytest

from tacl.actions.operations import OPERATIONS, PREFIX
from tacl_daemon.web import access

CHECKS = "not_a_server_error", "status_code_conformance", "content_type_conformance", "response_schema_conformance"


@pytest.fixture(scope="module")
def schemathesis():
    return pytest.importorskip("schemathesis")


@pytest.fixture(scope="module")
def schema(served, schemathesis):
    for model in ("ours", "ours", "fed"):
        served.train(model)
    found = schemathesis.openapi.from_dict(served.ask("GET", f"{PREFIX}/openapi.json", "viewer").json)
    found.validate()
    return found


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.name)
def test_no_call_makes_a_server_error(served, schemathesis, schema, operation, monkeypatch):
    monkeypatch.setattr(access, "CALLS_PER_S", 10**6)
    monkeypatch.setattr(access, "CPU_SHARE", 10**6)
    described, strategies = schema[PREFIX + operation.path][operation.method], hypothesis.strategies
    modes = [schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE][
        : 1 + bool(operation.parameters)
    ]
    checks = schemathesis.checks.CHECKS.get_by_names(CHECKS)

    @hypothesis.seed(int(os.environ.get("API_SEED", 0)))
    @hypothesis.settings(
        max_examples=int(os.environ.get("API_EXAMPLES", 3)), suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(
        strategies.one_of([described.as_strategy(generation_mode=mode) for mode in modes]),
        strategies.sampled_from(["ours", "fed", None]),
        strategies.sampled_from(["operator", "operator", "growth"]),
    )
    def call(case, model, token):
        # A made-up name hardly ever gets past the first check.
        for arguments in (case.path_parameters, case.query, case.body):
            if isinstance(arguments, dict):
                real = {"model": model, "name": model, "models": [model], "names": [model]} if model else {}
                arguments.update({key: real[key] for key in real.keys() & arguments.keys()})
                if arguments.get("wait_s") and isinstance(arguments["wait_s"], int | float):
                    arguments["wait_s"] = min(arguments["wait_s"], 0.01)
        headers = {"Authorization": f"Bearer {served.tokens[token]}"}
        case.call_and_validate(base_url=served.page_url, headers=headers, checks=checks, timeout=120)

    call()
