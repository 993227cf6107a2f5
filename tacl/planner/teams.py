"""Keeps each team within its limit on workers, by choosing which of its waiting updates the plan may start.

The others look to the plan like updates that cannot run, so no worker is reserved or rented for them.
"""

from dataclasses import dataclass, field

from tacl.core.domain import NEVER
from tacl.planner.observation import Observation, UpdateInfo
from tacl.planner.penalties import PATIENCE_S

# A queued update is expected to take this many times its fastest run.
RUN_MARGIN = 1.25


@dataclass
class _Team:
    limit: int
    # The number of workers of each update that has started.
    running: dict[str, int] = field(default_factory=dict)
    # The updates that could start, as the scheduler reported them, and as they were last passed on to the plan.
    waiting: dict[str, UpdateInfo] = field(default_factory=dict)
    passed_on: dict[str, UpdateInfo] = field(default_factory=dict)

    def choose(self, now_s: float) -> dict[str, UpdateInfo]:
        """Every waiting update as the plan should see it. The most urgent get the room that the team has left."""
        room = self.limit - sum(self.running.values())
        admitted, queued = dict[str, UpdateInfo](), dict[str, UpdateInfo]()
        for name, update in sorted(self.waiting.items(), key=lambda item: _urgency(item[1], now_s)):
            # A gang keeps the room that it waits for, or smaller updates would pass it for ever.
            room -= update.width if update.width <= self.limit else 0
            (admitted if room >= 0 and update.width <= self.limit else queued)[name] = update
        # An admitted update may wait for a lower price, but only for as long as the queue behind it can.
        end_s, work_s = NEVER, 0.0
        for update in queued.values():
            run_s = RUN_MARGIN * update.fastest_s
            end_s, work_s = min(end_s, update.due_s - run_s - work_s / self.limit), work_s + run_s * update.width
        return {name: _due_by(update, end_s) for name, update in admitted.items()} | {
            name: update._replace(modes=[], waiting=False, unknown=True) for name, update in queued.items()
        }


class TeamLimits:
    def __init__(self) -> None:
        self._teams: dict[str, _Team] = {}
        self._team_of: dict[str, str] = {}
        # The last known lane of each model.
        self._lanes: dict[str, tuple[str, ...]] = {}

    def apply(self, observation: Observation) -> Observation:
        """The observation as the plan should see it, with the updates that have gained or lost their turn added."""
        if observation.cluster:
            self._teams, self._team_of, self._lanes = {}, {}, {}
        teams = [self._note(name, update, observation) for name, update in observation.updates.items()]
        changed = dict.fromkeys(filter(None, teams))
        if not changed:
            return observation
        updates, lanes = dict(observation.updates), dict(observation.lanes)
        for team in map(self._teams.__getitem__, changed):
            before, team.passed_on = team.passed_on, team.choose(observation.now_s)
            for name, update in team.passed_on.items():
                if name in updates or update != before.get(name):
                    updates[name] = update
                    if update.model is not None:
                        lanes.setdefault(update.model, self._lanes[update.model])
        return observation._replace(updates=updates, lanes=lanes)

    def started(self, name: str) -> None:
        """A start was proposed. It counts against the limit until the scheduler reports the update again."""
        if (team := self._teams.get(self._team_of.get(name, ""))) and (update := team.waiting.pop(name, None)):
            team.running[name] = update.width

    def _note(self, name: str, update: UpdateInfo | None, observation: Observation) -> str | None:
        """Record an update's state. Return its team if the choice for that team may have changed."""
        if update is None or update.team is None:
            if (team_name := self._team_of.pop(name, None)) is not None:
                self._teams[team_name].running.pop(name, None)
                self._teams[team_name].waiting.pop(name, None)
            return team_name
        team_name, limit = update.team
        team = self._teams.setdefault(team_name, _Team(limit))
        # A model whose file has a mistake keeps its earlier policy, which may have another limit.
        self._team_of[name], team.limit = team_name, min(team.limit, limit)
        was = team.running.pop(name, None), team.waiting.pop(name, None)
        if update.model is not None:
            self._lanes[update.model] = observation.lanes[update.model]
        if update.placement:
            team.running[name] = update.width
        elif update.waiting and update.modes and (update.model is None or self._lanes[update.model][0] == name):
            team.waiting[name] = update
        return team_name if name in team.waiting or was != (team.running.get(name), None) else None


def _urgency(update: UpdateInfo, now_s: float) -> tuple[float, float, float]:
    """The time by which it must start. Among those that are past it, the heaviest comes first."""
    start_s = (update.bounds[0].arrival_s + PATIENCE_S if update.due_s == NEVER else update.due_s) - update.fastest_s
    return max(start_s, now_s), -max(bound.weight for bound in update.bounds), start_s


def _due_by(update: UpdateInfo, end_s: float) -> UpdateInfo:
    end_s = max(end_s, update.bounds[-1].arrival_s + update.fastest_s)
    return update._replace(bounds=tuple(bound._replace(due_s=min(bound.due_s, end_s)) for bound in update.bounds))
