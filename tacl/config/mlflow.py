"""The `[mlflow]` table: the registry in which versions are registered."""

import os
import re

from tacl.config.section import Section
from tacl.errors import TaclError

CANDIDATE_ALIAS, CANARY_ALIAS = "candidate", "canary"


class MlflowConfig(Section, frozen=True, kw_only=True):
    # None: MLFLOW_TRACKING_URI. It may hold a password.
    url: str | None = None
    experiment: str = "tacl"
    # It is put before each model's name, to make the name of the registered model.
    prefix: str = ""
    # The alias of the live version.
    alias: str = "live"
    # Whether a version's files are copied to MLflow. If not, it points at the store.
    upload: bool = True

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,255}", self.alias) or re.fullmatch(r"(?i)latest|v\d+", self.alias):
            raise ValueError(f'MLflow does not allow the alias {self.alias!r}; use a word such as "live" or "champion"')
        if self.alias in (CANDIDATE_ALIAS, CANARY_ALIAS):
            raise ValueError(f"tacl uses the alias {self.alias!r} for versions that are not live; choose another")
        if not self.experiment:
            raise ValueError('"experiment" is empty; leave it out for "tacl"')

    def __repr__(self) -> str:
        return f"MlflowConfig(experiment={self.experiment!r}, prefix={self.prefix!r}, alias={self.alias!r})"

    def tracking_uri(self) -> str:
        if not (uri := self.url or os.environ.get("MLFLOW_TRACKING_URI")):
            raise TaclError('it has no address; set "url" under [mlflow], or MLFLOW_TRACKING_URI')
        return uri
