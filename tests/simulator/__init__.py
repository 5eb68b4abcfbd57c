"""A machine with several CUDA cards, on one that has none. README.md beside this file gives its rules."""

import json
import os
import sys
import time
from pathlib import Path

from models.hardware.cards import imagined

SITE = Path(__file__).resolve().parent / "site"


class Rig:
    """`cards` and `free` are written like `--cards`: 4x24GiB, or 24GiB@936,2x8GiB@360."""

    def __init__(self, folder, cards, free=None, capability=(8, 6), broken_peer=False, graphs=True, triton=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        total = [card.total for card in imagined(cards)]
        left = [card.free for card in imagined(free)] if free else total
        self.state = {"total": total, "capability": capability, "broken_peer": broken_peer, "faults": 0}
        self.state |= {"graphs": graphs, "triton": triton, "bandwidth": [card.bandwidth for card in imagined(cards)]}
        self.state["busy"] = [size - room for size, room in zip(total, left + total[len(left) :], strict=True)]
        self._write()

    def _write(self):
        (self.folder / "draft").write_text(json.dumps(self.state))
        (self.folder / "draft").replace(self.folder / "rig.json")

    def change(self, **values):
        self.state.update(values)
        self._write()
        time.sleep(0.1)  # processes reread it every 50 ms

    def fault(self):
        self.change(faults=self.state["faults"] + 1)

    def leave_free(self, gpu, size):
        """Another program takes the card, all but `size`, which counts what we already hold."""
        busy = list(self.state["busy"])
        busy[gpu] = self.state["total"][gpu] - size
        self.change(busy=busy)

    @property
    def env(self):
        """For a child process."""
        path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
        return {"SIMULATED_CARDS": str(self.folder), "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}

    def reports(self):
        """One for each process that opened a card, the oldest first."""
        files = sorted(self.folder.glob("report-*.json"), key=lambda file: file.stat().st_mtime_ns)
        return [json.loads(file.read_text()) for file in files]

    def early_unmaps(self):
        """The count in all processes that have used these cards, this one among them."""
        if "virtual_cuda" in sys.modules:
            sys.modules["virtual_cuda"].machine.write_report()
        return sum(report["early_unmaps"] for report in self.reports())

    def attach(self):
        """Make these the cards of this very process, in place of any before. Returns the machine."""
        if str(SITE) not in sys.path:
            sys.path.append(str(SITE))
        import virtual_cuda

        virtual_cuda.install(self.folder)
        return virtual_cuda.machine


def detach():
    """Leave this process without cards."""
    if "virtual_cuda" in sys.modules:
        sys.modules["virtual_cuda"].remove()
