"""Real processes under real faults, with an audit of the store; or the times that takeovers take by default."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from chaos import storm, takeovers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--server", default=shutil.which("redis-server") or shutil.which("valkey-server"))
    parser.add_argument("--takeovers", type=int, metavar="ROUNDS", help="time takeovers instead")
    options = parser.parse_args()
    if not options.server:
        parser.error("this needs redis-server or valkey-server")
    folder = Path(tempfile.mkdtemp(prefix="tacl-chaos-"))
    print(f"Working in {folder}, which is kept if anything goes wrong.", flush=True)
    if options.takeovers:
        for what, times_s in takeovers.measure(options.server, folder, options.takeovers).items():
            print(f"{what}: {min(times_s):.1f} to {max(times_s):.1f} s")
    else:
        verdict = storm.run(options.server, folder, options.faults, options.seed)
        for name, number in [*sorted(verdict.faults.items()), *verdict.facts.items()]:
            print(f"{number:8,}  {name}")
        if verdict.problems:
            sys.exit("\n".join([*verdict.problems[:50], f"{len(verdict.problems)} problems"]))
        print(f"{verdict.faults.total()} faults: nothing lost, doubled or corrupt.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
