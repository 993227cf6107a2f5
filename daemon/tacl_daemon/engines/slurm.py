"""Slurm, through sbatch, squeue and scancel. A job's name says which pool and rental it belongs to."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tacl.core.pools import Identity
from tacl.errors import TaclError
from tacl.system.masking import Mask
from tacl_daemon.engines.engine import LONGEST_REASON, Engine, EngineJob

# The name comes last, since those of other jobs may hold anything.
FIELDS = "JobID:0|,State:0|,PreemptTime:0|,Reason:0|,Name:0"
RUNNING = {"RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"}
ENDING = {"COMPLETING", "STAGE_OUT"}
# The cluster or a person took the job away, which is no fault of its trainers.
TAKEN_AWAY = {"PREEMPTED", "CANCELLED", "NODE_FAIL", "TIMEOUT", "DEADLINE", "REVOKED"}
FAILED = {"COMPLETED", "FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"}
# A job that is pending for one of these reasons stays so until a person acts.
STUCK_REASONS = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit|Down|Inactive)|BadConstraints|Invalid|NeverSatisfied|Held|held|PerJob"
)
_OWN_OUTPUT = re.compile(r"^#SBATCH.*\s(--output|-o)", re.MULTILINE)


class Slurm(Engine):
    listing_pause_s = 5.0

    def jobs(self) -> list[EngineJob]:
        # These would narrow the list, and a job that is not listed counts as gone.
        env = dict.fromkeys((name for name in os.environ if name.startswith("SQUEUE_")), None)
        argv = ["squeue", "--noheader", "--all", f"--user={os.geteuid()}", "--states=all", f"--Format={FIELDS}"]
        rows = (line.split("|") for line in self._run(argv, env).splitlines())
        return [_job(*map(str.strip, row)) for row in rows if len(row) == 5 and row[4].startswith(self._prefix)]

    def start(self, identity: Identity) -> EngineJob:
        number = self._submit(identity, "--parsable").strip().rpartition("\n")[2].partition(";")[0]
        return EngineJob(number, identity.rental, identity.worker)

    def stop(self, job: EngineJob) -> None:
        env = dict.fromkeys((name for name in os.environ if name.startswith("SCANCEL_")), None)
        self._run(["scancel", "--quiet", job.id], env)

    def check(self) -> Iterator[str]:
        yield f"squeue answers, and has {sum(job.state != 'gone' for job in self.jobs()):,} of its jobs"
        self._submit(Identity(f"{self.name}-1", "check", self.settings.device, 1.0), "--test-only")
        yield "sbatch accepts its template"

    def last_output(self, job: EngineJob) -> str:
        with suppress(OSError), self._log_file(job.worker).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            return Mask(os.environ).read(file, size - LONGEST_REASON, size).decode(errors="replace").strip()
        return ""

    @property
    def _prefix(self) -> str:
        return f"tacl.{self.owner}."

    def _log_file(self, worker: str) -> Path:
        return self._config.home / "pools" / f"{worker}.log"

    def _submit(self, identity: Identity, option: str) -> str:
        script, name = self._template(), f"{self._prefix}{identity.rental}.{identity.worker}"
        if re.search(r"^#SBATCH.*\s(--array|-a|--clusters|-M)\b", script, re.MULTILINE):
            raise TaclError(f"{self.settings.template} must make one job here; take out --array or --clusters")
        # After a preemption the planner decides anew where the work goes.
        argv = ["sbatch", option, f"--job-name={name}", "--no-requeue", "--export=ALL"]
        if not _OWN_OUTPUT.search(script):
            file = self._log_file(identity.worker)
            self._config.home.mkdir(0o700, exist_ok=True)
            file.parent.mkdir(exist_ok=True)
            if option == "--parsable":
                file.unlink(missing_ok=True)
            argv.append(f"--output={str(file).replace('%', '%%')}")
        return self._run(argv, identity.environment(), text=script)


def _job(number: str, state: str, preempt_time: str, reason: str, name: str) -> EngineJob:
    rental, _, worker = name.split(".", 2)[2].partition(".")
    said = f"job {number} is {state}" + f" ({reason})" * (reason not in ("", "None"))
    job = EngineJob(number, rental, worker, reason=said, preempted=state in TAKEN_AWAY or preempt_time[:1].isdigit())
    if state in TAKEN_AWAY or state in FAILED:
        return job._replace(state="gone")
    if state in ENDING:
        return job._replace(state="ending")
    if state in RUNNING:
        return job._replace(state="preempting" if job.preempted else "running")
    return job._replace(state="stuck" if STUCK_REASONS.search(reason) else "pending")
