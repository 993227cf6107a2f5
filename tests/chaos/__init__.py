"""Real processes, trainers and Redis servers under real faults, judged by what is in the store."""
