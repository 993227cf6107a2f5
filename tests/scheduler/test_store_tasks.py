import queue
import threading

from learning import Project
from support import eventually
from tacl.core.events import Pinned
from tacl.core.instructions import Pin
from tacl_daemon.scheduler import store_tasks


def test_models_whose_data_hangs_hold_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(store_tasks, "STALL_S", 0.01)
    tasks, mended, answers = store_tasks.StoreTasks(Project(tmp_path).config), threading.Event(), queue.Queue()

    def pin(task):
        if task.model != "sound":
            mended.wait()
        return Pinned(task.model, None)

    monkeypatch.setattr(tasks.releases, "pin", pin)
    stuck, over = [f"stuck-{n}" for n in range(2 * store_tasks.THREADS + 1)], threading.Event()
    try:
        for model in (*stuck, "sound"):
            tasks.carry_out(Pin(model, model, (), True), answers.put, over)
        eventually(lambda: tasks.maintain(stuck[0], set(), over) or not answers.empty())
        assert answers.get().update == "sound"
    finally:
        mended.set()
    assert sorted(answers.get(timeout=30).update for _ in stuck) == sorted(stuck)
    tasks.close()
